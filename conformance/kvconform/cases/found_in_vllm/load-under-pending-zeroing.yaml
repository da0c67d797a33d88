format: 1
title: A block is zeroed for a request that is then aborted, and loaded into before the zeroing runs
source: https://github.com/vllm-project/vllm/pull/50696
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, state: true}]
  max_model_len: 12
  spare_blocks: 0
  async_scheduling: true
actions:
  - submit: {request: A, tokens: 5}
  - step: {times: 12}
  - reset: {}
  - hold: {role: compute}
  - submit: {request: B, tokens: 11}
  - step: {}
  - abort: {request: B}
  - submit: {request: C, tokens: 5, prefix: A}
  - step: {times: 4}
