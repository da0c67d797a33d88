format: 1
title: A cache salt and a LoRA adapter of one name share their first block
source: https://github.com/vllm-project/vllm/issues/44701
suite: lifecycle
actions:
  - submit: {request: A, tokens: 4, adapter: x}
  - step: {}
  - submit: {request: B, tokens: 5, prefix: A, salt: x}
