format: 1
title: A store that found no room is tried again after sleep has released its blocks
subject: vllm:OffloadingConnector
vllm: 0.36.0
suite: lifecycle
setup: {host_blocks: 3}
actions:
  - submit: {request: A, tokens: 16}
  - step: {}
  - submit: {request: B, tokens: 6, max_tokens: 4}
  - sleep: {}
