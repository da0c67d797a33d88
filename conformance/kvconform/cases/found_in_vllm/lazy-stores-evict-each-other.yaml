format: 1
title: The host tier is smaller than the set of blocks that lazy mode wants stored
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, window: 4}]
  max_model_len: 32
  spare_blocks: 2
  host_blocks: 4
  lazy: true
actions:
  - submit: {request: A, tokens: 8}
  - submit: {request: B, tokens: 1, max_tokens: 4}
known_failures:
  - {subject: "vllm:SimpleCPUOffloadConnector", rule: keeps-engine-awake}
  - {subject: "ascend:simple", vllm: "<0.27", rule: keeps-engine-awake}
