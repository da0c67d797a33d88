format: 1
title: A window chunk is stored by a request whose local hit left part of it null
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, window: 8}]
  host_blocks: 8
  blocks_per_chunk: 2
actions:
  - submit: {request: A, tokens: 6}
  - submit: {request: B, tokens: 8}
  - submit: {request: C, tokens: 20, prefix: A}
  - submit: {request: D, tokens: 21, max_tokens: 3, prefix: C}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: "<0.29", rule: loaded-kv-correct}
  - {subject: "vllm:MultiConnector", vllm: ">=0.30,<0.33", rule: loaded-kv-correct}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.33", rule: loaded-kv-correct}
