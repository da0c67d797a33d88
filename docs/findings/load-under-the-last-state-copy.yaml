format: 1
title: a load copy writes a part of block 8 that the copy of a block's last state reads, and nothing orders
  the two
subject: vllm:SimpleCPUOffloadConnector
vllm: 0.35.0
suite: stores
setup:
  groups:
  - {block_size: 16}
  - {block_size: 16, state: true}
  async_scheduling: true
  draft_tokens: 3
actions:
- submit: {request: G, tokens: 39, max_tokens: 7, prefix: C, shared: 175}
