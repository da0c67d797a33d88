format: 1
title: Looking up a partial tail on disk evicts a chunk that the same lookup has counted
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, state: true}]
  host_blocks: 8
  chunk_limit: 12
  match_unit: 2
  offload_decode: true
  disk_tier: true
actions:
  - submit: {request: B, tokens: 5, max_tokens: 4, prefix: A, shared: 6}
  - step: {times: 3}
  - submit: {request: C, tokens: 7, max_tokens: 2, prefix: A}
  - submit: {request: D, tokens: 7, max_tokens: 3, prefix: C, shared: 4}
  - step: {times: 4}
  - reset: {running: true}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.30,<0.31", rule: keeps-engine-awake}
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.34,<0.36", rule: no-crash-on-legal-input}
