format: 1
title: A request is aborted while its synchronous load fails, and the unloaded blocks stay cached
subject: vllm:reference
vllm: 0.36.0
suite: lifecycle
setup:
  groups:
  - {block_size: 16}
  max_model_len: 512
  token_budget: 8192
  max_running: 256
  sync_load: true
  retention: true
  full_graphs: true
actions:
- submit: {request: A, tokens: 17}
- step: {times: 4}
- reset: {}
- fail_load: {}
- submit: {request: B, tokens: 17, prefix: A}
- abort: {request: B, mid_step: true}
- submit: {request: C, tokens: 17, prefix: A}
