format: 1
title: A request that was preempted goes on to fill more blocks
source: https://github.com/vllm-project/vllm/pull/57816
suite: lifecycle
setup:
  offload_decode: true
actions:
  - submit: {request: A, tokens: 9, max_tokens: 24}
  - step: {times: 3}
  - reset: {running: true}
