format: 1
title: A request completes in the step that fills its blocks
source: https://github.com/vllm-project/vllm/issues/53498
suite: stores
actions:
  - submit: {request: A, tokens: 9}
