format: 1
title: Too few window blocks are reserved for a loading request, and the load behind it takes the rest
subject: vllm:MooncakeStoreConnector
vllm: 0.36.0
suite: lifecycle
setup:
  groups:
  - {block_size: 16}
  - {block_size: 16, window: 18}
  max_model_len: 192
  spare_blocks: 2
  token_budget: 128
  max_running: 256
  on_load_failure: fail
  retention: true
  full_graphs: true
actions:
- submit: {request: A, tokens: 64}
- step: {times: 2}
- reset: {}
- submit: {request: B, tokens: 177, prefix: A}
- submit: {request: C, tokens: 65, prefix: A}
