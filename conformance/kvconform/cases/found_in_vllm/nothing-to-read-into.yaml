format: 1
title: A request waits for a remote read, but has no block to read into
source: https://github.com/vllm-project/vllm/pull/56640
suite: lifecycle
setup:
  groups: [{block_size: 4, attention_chunk: 8}]
actions:
  - submit: {request: A, tokens: 8}
