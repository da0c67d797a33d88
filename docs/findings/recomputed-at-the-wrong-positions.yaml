format: 1
title: After a failed synchronous load, the runner recomputes a prompt from where it had got to
source: https://github.com/vllm-project/vllm/issues/49250
subject: vllm:reference
vllm: 0.35.0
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
- submit: {request: A, tokens: 16}
- step: {times: 4}
- reset: {}
- fail_load: {}
- submit: {request: B, tokens: 17, prefix: A}
- step: {times: 3}
