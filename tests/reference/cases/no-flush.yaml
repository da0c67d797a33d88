format: 1
suite: lifecycle
setup:
  groups:
  - {block_size: 4}
  - {block_size: 4, window: 5}
  max_model_len: 32
  spare_blocks: 0
  host_blocks: 8
  token_budget: 7
actions:
- submit: {request: A, tokens: 25}
- submit: {request: B, tokens: 13}
