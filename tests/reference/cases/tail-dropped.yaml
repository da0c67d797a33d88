format: 1
suite: stores
setup:
  groups:
  - {block_size: 16}
  - {block_size: 4, window: 12}
  chunk_limit: 7
actions:
- submit: {request: A, tokens: 15}
- abort: {request: A, mid_step: true}
