format: 1
title: After a preemption, a partial hit needs more blocks than the smallest pool has
suite: lifecycle
setup:
  groups: [{block_size: 16}, {block_size: 16, state: true}]
  max_model_len: 32
  spare_blocks: 0
  match_unit: 8
actions:
  - submit: {request: A, tokens: 16}
  - step: {times: 6}
  - reset: {}
  - submit: {request: B, tokens: 31, prefix: A}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", rule: eventually-completes}
  - {subject: "vllm:MultiConnector", vllm: "<0.29", rule: eventually-completes}
  - {subject: "vllm:MultiConnector", vllm: ">=0.30", rule: eventually-completes}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.31", rule: eventually-completes}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.31", rule: eventually-completes}
  - {subject: "vllm:reference", vllm: "<0.31", rule: eventually-completes}
