format: 1
title: A Mamba state is moved to its running block before a synchronous load has brought it
subject: vllm:reference
vllm: 0.36.0
suite: lifecycle
setup:
  groups:
  - {block_size: 256}
  - {block_size: 256, state: true}
  max_model_len: 8192
  token_budget: 8192
  max_running: 256
  async_scheduling: true
  on_load_failure: fail
  sync_load: true
  retention: true
  full_graphs: true
actions:
- submit: {request: A, tokens: 256}
- step: {times: 3}
- reset: {}
- submit: {request: B, tokens: 257, prefix: A}
