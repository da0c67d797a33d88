format: 1
title: The last prompt token is computed again, and its window starts in a block that was not sent
subject: vllm:NixlConnector
vllm: 0.36.0
suite: lifecycle
setup:
  groups:
  - {block_size: 16}
  - {block_size: 16, window: 18}
  max_model_len: 512
  token_budget: 8192
  max_running: 256
  async_scheduling: true
  on_load_failure: fail
  retention: true
  full_graphs: true
actions:
- submit: {request: A, tokens: 49}
