format: 1
title: After an external reset, one block is entered twice for one store
suite: lifecycle
setup:
  groups: [{block_size: 4, window: 6}]
  max_model_len: 48
  spare_blocks: 0
  token_budget: 7
  chunk_limit: 5
actions:
  - submit: {request: A, tokens: 40, max_tokens: 2}
  - submit: {request: B, tokens: 12, max_tokens: 3}
  - step: {times: 8}
  - reset: {external: true}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: "<0.36", rule: no-crash-on-legal-input}
  - {subject: "ascend:simple", vllm: ">=0.35", rule: no-crash-on-legal-input}
