format: 1
title: The read of a prefill fails in a model with two cache groups
source: https://github.com/vllm-project/vllm/pull/52232
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, window: 8}]
actions:
  - fail_load: {}
  - submit: {request: A, tokens: 9}
  - step: {times: 4}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:NixlConnector", vllm: "<0.30", rule: failure-in-time}
