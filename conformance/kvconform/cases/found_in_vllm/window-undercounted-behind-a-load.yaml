format: 1
title: Too few window blocks are reserved for a loading request, and the load behind it takes the rest
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, window: 6}]
  max_model_len: 48
  spare_blocks: 2
actions:
  - submit: {request: A, tokens: 16}
  - step: {times: 2}
  - reset: {}
  - submit: {request: B, tokens: 46, prefix: A}
  - submit: {request: C, tokens: 18, prefix: A}
known_failures:
  - {subject: "vllm:reference", rule: eventually-completes}
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.26", rule: eventually-completes}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
