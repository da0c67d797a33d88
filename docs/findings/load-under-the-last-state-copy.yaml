format: 1
title: A finished request's block is loaded into while the runner still copies a state out of it
subject: vllm:SimpleCPUOffloadConnector
vllm: 0.35.0
suite: stores
setup:
  groups: [{block_size: 16}, {block_size: 16, state: true}]
  async_scheduling: true
  draft_tokens: 3
actions:
  - submit: {request: G, tokens: 39, max_tokens: 7, prefix: C, shared: 175}
