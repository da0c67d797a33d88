format: 1
title: A victim that the step had already scheduled hits the chunk that it never computed
subject: vllm:SimpleCPUOffloadConnector
vllm: 0.36.0
suite: lifecycle
setup:
  groups:
  - {block_size: 16}
  max_model_len: 2048
  spare_blocks: 0
  token_budget: 8192
  chunk_limit: 256
  max_running: 256
  priority: true
  on_load_failure: fail
  retention: true
  full_graphs: true
actions:
- submit: {request: low, tokens: 2000, priority: 1}
- submit: {request: other, tokens: 4, max_tokens: 10}
- step: {times: 4}
- submit: {request: high, tokens: 512, max_tokens: 4}
