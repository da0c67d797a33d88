format: 1
title: A preempted request's block is written again while its store is pending
suite: lifecycle
setup: {max_model_len: 32, spare_blocks: 2, chunk_limit: 8}
actions:
  - submit: {request: A, tokens: 17}
  - submit: {request: B, tokens: 22, max_tokens: 4}
  - submit: {request: C, tokens: 17}
