format: 1
title: A request that loads the end of its prefix does not mark the start, which the GPU served
suite: stores
setup:
  groups: [{block_size: 8}]
  max_model_len: 32
  spare_blocks: 0
  host_blocks: 4
actions:
  - submit: {request: A, tokens: 16}
  - step: {times: 3}
  - submit: {request: B, tokens: 16, prefix: A}
  - step: {times: 4}
  - submit: {request: C, tokens: 25}
  - submit: {request: D, tokens: 9, prefix: B}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.31", rule: evicts-least-recent}
