format: 1
title: One rank's tokens are taken for consecutive ones
subject: vllm:MooncakeConnector
vllm: 0.36.0
suite: lifecycle
setup: {groups: [{block_size: 32}], mla: true, ranks: 2, context_parallel: true, single_decoder: true}
actions:
  - submit: {request: A, tokens: 40}
