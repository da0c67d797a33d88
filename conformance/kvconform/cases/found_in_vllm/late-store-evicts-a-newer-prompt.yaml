format: 1
title: A finished request's store is retried after the engine has rested, and evicts a newer prompt
suite: stores
setup: {host_blocks: 4}
actions:
  - submit: {request: A, tokens: 4}
  - submit: {request: B, tokens: 20, prefix: A}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.36", rule: evicts-least-recent}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.24", rule: store-after-write}
  - {subject: "ascend:simple", vllm: "==0.23.*", rule: store-after-write}
