format: 1
title: A prefill is preempted while its last step is in flight
source: https://github.com/vllm-project/vllm/pull/50297
suite: lifecycle
setup:
  async_scheduling: true
actions:
  - submit: {request: A, tokens: 9}
  - step: {}
  - reset: {running: true}
