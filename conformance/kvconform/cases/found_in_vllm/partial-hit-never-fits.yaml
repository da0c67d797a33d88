format: 1
title: A hit that ends within a block needs more blocks than the smallest pool has
suite: lifecycle
setup:
  groups: [{block_size: 16}, {block_size: 16, state: true}]
  max_model_len: 32
  spare_blocks: 0
  match_unit: 8
actions:
  - submit: {request: A, tokens: 9}
  - step: {times: 4}
  - submit: {request: B, tokens: 17, prefix: A}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.26", rule: eventually-completes}
  - {subject: "vllm:MultiConnector", rule: eventually-completes}
  - {subject: "vllm:OffloadingConnector", rule: eventually-completes}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.26", rule: eventually-completes}
  - {subject: "vllm:reference", rule: eventually-completes}
  - {subject: "ascend:simple", vllm: ">=0.26", rule: eventually-completes}
