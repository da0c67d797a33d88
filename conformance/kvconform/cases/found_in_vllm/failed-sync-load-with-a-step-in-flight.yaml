format: 1
title: A synchronous load fails after the next step has been scheduled
source: https://github.com/vllm-project/vllm/issues/49250
suite: lifecycle
setup:
  sync_load: true
  async_scheduling: true
actions:
  - submit: {request: A, tokens: 9}
  - step: {times: 12}
  - reset: {}
  - fail_load: {}
  - submit: {request: B, tokens: 9, max_tokens: 4, prefix: A}
  - step: {times: 4}
known_failures:
  - {subject: "vllm:reference", vllm: "<0.36", rule: loaded-kv-correct}
