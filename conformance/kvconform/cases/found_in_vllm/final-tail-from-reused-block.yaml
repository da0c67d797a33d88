format: 1
title: An aborted request's window block goes to another request before its tail is stored
suite: stores
setup:
  groups: [{block_size: 32}, {block_size: 4, window: 8}]
  token_budget: 8
actions:
  - submit: {request: A, tokens: 12}
  - abort: {request: A, mid_step: true}
  - submit: {request: B, tokens: 1}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: "<0.27", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.27", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.30,<0.35", rule: store-only-valid-kv}
