format: 1
title: A write lands in blocks that the decode engine has given up on
subject: vllm:MooncakeConnector
vllm: 0.36.0
suite: lifecycle
setup: {groups: [{block_size: 32}], max_model_len: 96}
actions:
  - hold: {role: load}
  - submit: {request: A, tokens: 64, max_tokens: 3}
  - step
  - wait: {seconds: 70}
  - submit: {request: B, tokens: 63, max_tokens: 4}
  - step
  - wait: {seconds: 45}
