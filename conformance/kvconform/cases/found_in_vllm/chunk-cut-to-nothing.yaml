format: 1
title: Mamba ends a chunk at a block boundary, and the drafter forbids it to end there
suite: lifecycle
setup:
  groups: [{block_size: 8}, {block_size: 8, state: true}]
  token_budget: 12
  draft_tokens: 2
  multi_module_draft: true
actions:
  - submit: {request: A, tokens: 20}
  - submit: {request: B, tokens: 9}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.26,<0.27", rule: loaded-kv-correct}
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.34", rule: eventually-completes}
  - {subject: "vllm:MultiConnector", vllm: "<0.27", rule: loaded-kv-correct}
  - {subject: "vllm:MultiConnector", vllm: ">=0.34", rule: eventually-completes}
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.34", rule: eventually-completes}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.34", rule: eventually-completes}
  - {subject: "vllm:reference", vllm: ">=0.35", rule: eventually-completes}
  - {subject: "ascend:simple", vllm: ">=0.35", rule: eventually-completes}
