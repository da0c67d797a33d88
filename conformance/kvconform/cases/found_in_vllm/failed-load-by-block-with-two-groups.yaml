format: 1
title: A load fails in a model with two cache groups
source: https://github.com/vllm-project/vllm/pull/50388
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, window: 8}]
  on_load_failure: fail
actions:
  - submit: {request: A, tokens: 9}
  - step: {times: 12}
  - reset: {}
  - fail_load: {}
  - submit: {request: B, tokens: 9, prefix: A}
  - step: {times: 4}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.22,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:NixlConnector", vllm: "<0.30", rule: failure-in-time}
  - {subject: "vllm:reference", vllm: "<0.30", rule: no-crash-on-legal-input}
