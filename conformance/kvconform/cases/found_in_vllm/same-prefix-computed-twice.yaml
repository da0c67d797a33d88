format: 1
title: Two requests compute the same block side by side
suite: stores
actions:
  - submit: {request: A, tokens: 3, max_tokens: 3}
  - submit: {request: B, tokens: 3, max_tokens: 3, prefix: A}
known_failures:
  - {subject: "vllm:SimpleCPUOffloadConnector", rule: stores-are-reachable}
  - {subject: "ascend:simple", vllm: "<0.27", rule: stores-are-reachable}
