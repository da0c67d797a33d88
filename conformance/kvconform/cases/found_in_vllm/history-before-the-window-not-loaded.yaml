format: 1
title: A block that a multi-module drafter keeps before the window is cached without being loaded
suite: lifecycle
setup:
  groups: [{block_size: 16}, {block_size: 16, window: 32}]
  draft_tokens: 3
  multi_module_draft: true
  token_budget: 128
actions:
  - submit: {request: A, tokens: 76}
known_failures:
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.30", rule: loaded-kv-correct}
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.28,<0.33", rule: loaded-kv-correct}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
