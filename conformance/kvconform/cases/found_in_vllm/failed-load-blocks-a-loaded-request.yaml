format: 1
title: After a failed load, a request that cannot fit stands before one that holds blocks
suite: lifecycle
setup:
  groups: [{block_size: 8}, {block_size: 4, window: 5}]
  max_model_len: 32
  spare_blocks: 2
  async_scheduling: true
actions:
  - fail_load: {}
  - submit: {request: B, tokens: 29, prefix: A}
  - submit: {request: C, tokens: 16, max_tokens: 2}
  - submit: {request: D, tokens: 29, prefix: A}
  - step: {times: 5}
  - submit: {request: E, tokens: 25, prefix: D}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.22,<0.28", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:NixlConnector", vllm: "<0.30", rule: failure-in-time}
  - {subject: "vllm:NixlConnector", vllm: ">=0.30", rule: loaded-kv-correct}
  - {subject: "vllm:reference", vllm: "<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:reference", vllm: ">=0.30", rule: eventually-completes}
