format: 1
title: One child of a MultiConnector loads into a block that the other child is still storing
subject: vllm:MultiConnector
vllm: 0.36.0
suite: lifecycle
setup:
  groups: [{block_size: 16}]
  max_model_len: 256
  spare_blocks: 0
  token_budget: 8192
  on_load_failure: fail
actions:
  - submit: {request: A, tokens: 255}
  - restart
  - submit: {request: B, tokens: 255}
  - step
  - hold: {role: store}
  - step: {times: 40}
  - submit: {request: C, tokens: 255, prefix: A}
  - step: {times: 12}
