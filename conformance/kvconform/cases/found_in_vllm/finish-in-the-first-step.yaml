format: 1
title: A request completes in the step that fills its blocks
source: https://github.com/vllm-project/vllm/issues/53498
suite: stores
actions:
  - submit: {request: A, tokens: 9}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.30", rule: computed-is-stored}
