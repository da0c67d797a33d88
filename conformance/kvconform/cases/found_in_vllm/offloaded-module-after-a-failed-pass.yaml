format: 1
title: A module raises, and loses the wrapper that brings its weights to the device
source: https://github.com/vllm-project/vllm/pull/46690
suite: ring
setup: {without_uva: true}
actions:
  - fail_forward
  - forward
known_failures:
  - {subject: "vllm:uva", rule: slot-ownership}
