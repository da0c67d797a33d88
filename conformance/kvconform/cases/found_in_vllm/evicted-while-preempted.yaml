format: 1
title: A preempted request computes again what has left both tiers
suite: lifecycle
setup:
  max_model_len: 32
  spare_blocks: 0
  host_blocks: 6
  offload_decode: true
actions:
  - submit: {request: A, tokens: 8, max_tokens: 23}
  - submit: {request: B, tokens: 8, max_tokens: 11}
