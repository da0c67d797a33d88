format: 1
title: A session that has got its input still holds a slot in the runner, and is not counted
subject: vllm:SimpleCPUOffloadConnector
vllm: 0.36.0
suite: lifecycle
setup:
  groups: [{block_size: 16}]
  max_running: 2
actions:
  - submit: {request: A, tokens: 17}
  - step: {times: 40}
  - reset: {}
  - hold: {role: load}
  - submit: {request: B, tokens: 17, prefix: A}
  - step: {times: 5}
  - submit: {request: C, tokens: 6, streams: true}
  - submit: {request: D, tokens: 4, max_tokens: 4}
  - release: {role: load}
  - step: {}
  - append: {request: C, tokens: 4}
