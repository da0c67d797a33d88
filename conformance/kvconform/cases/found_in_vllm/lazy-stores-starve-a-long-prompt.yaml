format: 1
title: Lazy stores that evict each other always pin a free block, so a prompt that needs them all waits
suite: lifecycle
setup:
  max_model_len: 32
  spare_blocks: 0
  host_blocks: 8
  chunk_limit: 5
  lazy: true
actions:
  - submit: {request: A, tokens: 5, max_tokens: 4}
  - submit: {request: B, tokens: 29}
  - submit: {request: C, tokens: 9, max_tokens: 4}
  - submit: {request: D, tokens: 29, prefix: A}
known_failures:
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.29", rule: keeps-engine-awake}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.29,<0.30", rule: eventually-completes}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.34", rule: eventually-completes}
  - {subject: "ascend:simple", vllm: "<0.27", rule: keeps-engine-awake}
