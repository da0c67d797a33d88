format: 1
title: A load fails for a model with two cache groups, in a pool with little room
suite: lifecycle
setup:
  groups: [{block_size: 16}, {block_size: 8, window: 8}]
  max_model_len: 48
  spare_blocks: 0
actions:
  - submit: {request: A, tokens: 32}
  - submit: {request: B, tokens: 16}
  - submit: {request: C, tokens: 16, max_tokens: 2}
  - fail_load: {}
  - submit: {request: D, tokens: 33, prefix: A}
  - step: {times: 4}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.28,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.30,<0.35", rule: eventually-completes}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.34,<0.35", rule: eventually-completes}
  - {subject: "vllm:NixlConnector", vllm: "<0.30", rule: failure-in-time}
