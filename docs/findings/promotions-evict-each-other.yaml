format: 1
title: A prompt on disk is longer than the CPU tier, and its promotions evict each other
subject: vllm:OffloadingConnector
vllm: 0.35.0
suite: lifecycle
setup:
  groups:
  - {block_size: 16}
  max_model_len: 512
  host_blocks: 4
  token_budget: 8192
  max_running: 256
  async_scheduling: true
  on_load_failure: fail
  retention: true
  disk_tier: true
  full_graphs: true
actions:
- submit: {request: A, tokens: 80, max_tokens: 3}
