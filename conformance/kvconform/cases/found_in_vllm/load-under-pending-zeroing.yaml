format: 1
title: A block is loaded into while its zeroing for an earlier owner is still queued
source: https://github.com/vllm-project/vllm/pull/50696
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, state: true}]
  max_model_len: 32
  spare_blocks: 0
  chunk_limit: 8
  priority: true
  async_scheduling: true
actions:
  - submit: {request: A, tokens: 8}
  - abort: {request: A, mid_step: true}
  - submit: {request: B, tokens: 23, max_tokens: 3, prefix: A}
  - submit: {request: C, tokens: 1, prefix: A}
  - submit: {request: D, tokens: 2, max_tokens: 4, priority: 1}
  - submit: {request: E, tokens: 2, max_tokens: 4, priority: 1}
  - submit: {request: F, tokens: 5}
  - abort: {request: C}
  - submit: {request: G, tokens: 24, max_tokens: 2, prefix: C, shared: 19}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.26,<0.29", rule: loaded-kv-correct}
  - {subject: "vllm:MultiConnector", vllm: "<0.27", rule: load-after-prior-access}
  - {subject: "vllm:MultiConnector", vllm: ">=0.27,<0.29", rule: loaded-kv-correct}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.26,<0.27", rule: loaded-kv-correct}
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.27,<0.28", rule: load-after-prior-access}
