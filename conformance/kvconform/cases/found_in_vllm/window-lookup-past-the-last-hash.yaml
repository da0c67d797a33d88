format: 1
title: The lookup of a window-only model asks for a hash that the drafter has held back
suite: lifecycle
setup:
  groups: [{block_size: 4, window: 8}]
  draft_tokens: 2
  multi_module_draft: true
actions:
  - submit: {request: A, tokens: 5}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.34", rule: no-crash-on-legal-input}
  - {subject: "vllm:reference", vllm: ">=0.35", rule: no-crash-on-legal-input}
  - {subject: "ascend:simple", vllm: ">=0.35", rule: no-crash-on-legal-input}
