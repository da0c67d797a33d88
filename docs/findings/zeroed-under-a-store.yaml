format: 1
title: A block is zeroed for its next owner before its store has been flushed
subject: vllm:OffloadingConnector
vllm: 0.35.0
suite: lifecycle
setup:
  groups:
  - {block_size: 256}
  - {block_size: 256, state: true}
  max_model_len: 2048
  spare_blocks: 0
  token_budget: 2048
  max_running: 256
  on_load_failure: fail
  full_graphs: true
actions:
- submit: {request: A, tokens: 1280, max_tokens: 2}
- submit: {request: B, tokens: 1281}
