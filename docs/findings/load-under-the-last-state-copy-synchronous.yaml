format: 1
title: Under synchronous scheduling, a load overtakes the copy of a last Mamba state
subject: vllm:MooncakeStoreConnector
vllm: 0.35.0
suite: lifecycle
setup: {groups: [{block_size: 8}, {block_size: 8, state: true}], match_unit: 2, draft_tokens: 1, on_load_failure: fail}
actions:
  - submit: {request: A0, tokens: 17, max_tokens: 2}
  - step: {times: 10}
  - reset: {}
  - submit: {request: B0, tokens: 17, prefix: A0}
  - step: {times: 8}
  - submit: {request: A1, tokens: 21, max_tokens: 2}
  - step: {times: 10}
  - reset: {}
  - submit: {request: B1, tokens: 21, prefix: A1}
  - step: {times: 8}
  - submit: {request: A2, tokens: 23, max_tokens: 2}
  - step: {times: 10}
  - reset: {}
  - submit: {request: B2, tokens: 23, prefix: A2}
  - step: {times: 8}
