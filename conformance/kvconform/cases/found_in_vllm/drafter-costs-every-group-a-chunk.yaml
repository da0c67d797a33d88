format: 1
title: With a drafter, a Mamba hybrid loses hits that were stored
source: https://github.com/vllm-project/vllm/pull/52771
suite: stores
setup:
  groups: [{block_size: 4}, {block_size: 4, state: true}]
  draft_tokens: 1
  token_budget: 5
actions:
  - submit: {request: A, tokens: 17}
