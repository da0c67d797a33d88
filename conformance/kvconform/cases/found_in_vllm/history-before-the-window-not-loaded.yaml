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
