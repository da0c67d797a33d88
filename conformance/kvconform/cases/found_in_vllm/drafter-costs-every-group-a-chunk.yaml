format: 1
title: With a drafter, every cache group gives up its last chunk of a hit
source: https://github.com/vllm-project/vllm/pull/52771
suite: stores
setup:
  groups: [{block_size: 8}, {block_size: 4, window: 8}]
  draft_tokens: 1
actions:
  - submit: {request: A, tokens: 25}
