format: 1
title: A window block that another request only shares is taken for reallocated
suite: stores
setup:
  groups: [{block_size: 4, window: 12}]
  token_budget: 45
  blocks_per_chunk: 2
actions:
  - submit: {request: A, tokens: 56}
  - submit: {request: B, tokens: 57, prefix: A}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.33,<0.36", rule: tail-stored-once}
  - {subject: "ascend:simple", vllm: ">=0.35", rule: tail-stored-once}
