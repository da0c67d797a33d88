format: 1
title: A store is launched while the step that writes its block is still queued
source: https://github.com/vllm-project/vllm/issues/45704
suite: lifecycle
setup:
  async_scheduling: true
actions:
  - hold: {role: compute}
  - submit: {request: A, tokens: 9, max_tokens: 8}
  - step: {times: 6}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.24", rule: store-after-write}
  - {subject: "ascend:simple", vllm: "==0.23.*", rule: store-after-write}
