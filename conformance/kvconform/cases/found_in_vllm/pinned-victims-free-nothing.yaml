format: 1
title: Saves pin the blocks of both requests, so each preemption frees nothing and both start over
suite: lifecycle
setup:
  groups: [{block_size: 8}]
  max_model_len: 32
  spare_blocks: 0
  chunk_limit: 5
actions:
  - submit: {request: A, tokens: 16}
  - submit: {request: B, tokens: 25, prefix: A}
  - submit: {request: C, tokens: 9, max_tokens: 6, prefix: A}
