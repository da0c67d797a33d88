format: 1
title: With a drafter, the lookup wants one more window chunk than is stored
source: https://github.com/vllm-project/vllm/issues/53951
suite: stores
setup:
  groups: [{block_size: 16}, {block_size: 4, window: 6}]
  draft_tokens: 1
  token_budget: 64
actions:
  - submit: {request: A, tokens: 50}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.30", rule: stores-are-reusable}
