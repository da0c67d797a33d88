format: 1
title: A window is shorter than a chunk, and another request shares one of the chunk's blocks
suite: lifecycle
setup:
  groups: [{block_size: 4, window: 4}]
  token_budget: 7
  blocks_per_chunk: 3
actions:
  - submit: {request: A, tokens: 12}
  - submit: {request: B, tokens: 9, prefix: A}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: "<0.34", rule: loaded-kv-correct}
