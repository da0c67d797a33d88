format: 1
title: Saves pin the blocks of both requests, so each preemption frees nothing and both start over
suite: lifecycle
setup:
  groups: [{block_size: 8}]
  max_model_len: 32
  spare_blocks: 0
  chunk_limit: 5
actions:
  - submit: {request: A, tokens: 16}
  - submit: {request: B, tokens: 25, prefix: A}
  - submit: {request: C, tokens: 9, max_tokens: 6, prefix: A}
known_failures:
  - {subject: "vllm:ExampleConnector", rule: loaded-kv-correct}
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.28,<0.29", rule: eventually-completes}
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.30", rule: eventually-completes}
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.28,<0.29", rule: eventually-completes}
  - {subject: "vllm:MultiConnector", vllm: ">=0.30", rule: eventually-completes}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.24", rule: store-after-write}
  - {subject: "ascend:simple", vllm: "==0.23.*", rule: store-after-write}
