format: 1
title: A multi-module drafter needs a chunk before the window that the lookup did not check
source: https://github.com/vllm-project/vllm/pull/56709
suite: lifecycle
setup:
  groups: [{block_size: 8}, {block_size: 4, window: 4}]
  draft_tokens: 3
  multi_module_draft: true
  token_budget: 64
actions:
  - submit: {request: A, tokens: 33}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.31", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.27", rule: stores-are-reusable}
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.30,<0.31", rule: no-crash-on-legal-input}
