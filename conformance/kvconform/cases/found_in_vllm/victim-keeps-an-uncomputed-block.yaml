format: 1
title: A victim that the step had already scheduled leaves a block cached whose last slot was never computed
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, window: 12}]
  max_model_len: 32
  spare_blocks: 0
  priority: true
  lazy: true
actions:
  - submit: {request: A, tokens: 13, max_tokens: 8}
  - submit: {request: B, tokens: 1, max_tokens: 8, priority: 1}
  - step: {times: 4}
  - submit: {request: C, tokens: 7, max_tokens: 3}
known_failures:
  - {subject: "vllm:SimpleCPUOffloadConnector", rule: store-only-valid-kv}
  - {subject: "ascend:simple", vllm: "<0.27", rule: store-only-valid-kv}
