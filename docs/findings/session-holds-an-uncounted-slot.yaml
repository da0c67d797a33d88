format: 1
title: A session that has got its input still holds a slot in the runner, and is not counted
subject: vllm:SimpleCPUOffloadConnector
vllm: 0.35.0
suite: lifecycle
setup:
  groups: [{block_size: 16}]
  max_running: 2
actions:
  - submit: {request: A, tokens: 17}
  - step: {times: 8}
  - reset: {}
  - hold: {role: load}
  - submit: {request: B, tokens: 17, max_tokens: 4, prefix: A}
  - submit: {request: C, tokens: 4, streams: true}
  - submit: {request: D, tokens: 4, streams: true}
  - step: {times: 3}
  - release: {role: load}
  - step: {times: 2}
  - append: {request: D, tokens: 4}
