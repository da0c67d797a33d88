format: 1
suite: lifecycle
setup:
  groups:
  - {block_size: 8}
  max_model_len: 48
  spare_blocks: 0
  host_blocks: 4
  priority: true
actions:
- submit: {request: A, tokens: 8}
- step: {times: 2}
- submit: {request: B, tokens: 32, max_tokens: 2, prefix: A, priority: 1}
- submit: {request: C, tokens: 8, max_tokens: 12}
