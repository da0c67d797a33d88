format: 1
suite: stores
setup:
  groups:
  - {block_size: 4, window: 4}
actions:
- submit: {request: A, tokens: 11}
- step: {}
- submit: {request: B, tokens: 11, prefix: A}
