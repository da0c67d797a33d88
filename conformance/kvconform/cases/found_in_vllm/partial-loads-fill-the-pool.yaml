format: 1
title: Two loads that end within a block take the whole pool, and neither can make its copy
suite: lifecycle
setup:
  groups: [{block_size: 16}, {block_size: 16, state: true}]
  max_model_len: 32
  spare_blocks: 2
  match_unit: 8
actions:
  - submit: {request: A, tokens: 25}
  - step: {times: 5}
  - reset: {}
  - submit: {request: B, tokens: 25, prefix: A}
  - submit: {request: C, tokens: 25, prefix: A}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.27", rule: eventually-completes}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.30,<0.31", rule: keeps-engine-awake}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.30", rule: eventually-completes}
  - {subject: "vllm:NixlConnector", vllm: ">=0.35", rule: eventually-completes}
