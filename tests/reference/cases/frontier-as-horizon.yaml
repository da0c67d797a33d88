format: 1
suite: stores
setup:
  groups:
  - {block_size: 16}
  - {block_size: 4, window: 4}
  chunk_limit: 11
actions:
- submit: {request: A, tokens: 24}
