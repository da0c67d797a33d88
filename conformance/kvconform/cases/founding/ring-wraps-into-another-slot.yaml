format: 1
title: A ring of three with step two refills another module's slot
source: https://github.com/vllm-project/vllm/pull/54975
suite: ring
setup: {modules: 3, prefetch_step: 2}
actions:
  - forward: {}
known_failures:
  - {subject: "reference:wrapping-ring", rule: slot-ownership}
  - {subject: "vllm:prefetch", vllm: "<0.30", rule: slot-ownership}
  - {subject: "ascend:prefetch", vllm: "<0.27", rule: slot-ownership}
