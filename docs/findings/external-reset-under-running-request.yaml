format: 1
title: After an external reset, a running request's window blocks have long been reused
subject: vllm:OffloadingConnector
vllm: 0.35.0
suite: lifecycle
setup:
  groups:
  - {block_size: 16}
  - {block_size: 32, window: 17}
  max_model_len: 512
  token_budget: 128
  max_running: 256
  on_load_failure: fail
  retention: true
  full_graphs: true
actions:
- submit: {request: A, tokens: 81, max_tokens: 3}
- submit: {request: B, tokens: 63, max_tokens: 2}
- step: {times: 2}
- reset: {external: true}
