format: 1
title: A state's block is offered for storing in the step that gives it to another request
subject: vllm:OffloadingConnector
vllm: 0.36.0
suite: lifecycle
setup:
  groups: [{block_size: 16}, {block_size: 16, state: true}]
  max_model_len: 48
  spare_blocks: 6
  host_blocks: 4
  token_budget: 20
  draft_tokens: 2
  multi_module_draft: true
  match_unit: 8
actions:
  - submit: {request: B, tokens: 1, prefix: A}
  - step: {}
  - reset: {}
  - submit: {request: C, tokens: 1}
  - step: {}
  - submit: {request: D, tokens: 26, prefix: B}
  - submit: {request: E, tokens: 16, max_tokens: 4}
  - step: {times: 4}
  - submit: {request: F, tokens: 1, max_tokens: 2}
  - submit: {request: G, tokens: 18, max_tokens: 2, prefix: A}
