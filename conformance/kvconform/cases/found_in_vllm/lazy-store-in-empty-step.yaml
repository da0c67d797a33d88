format: 1
title: A lazy store is planned in a step that computes no token
suite: lifecycle
setup: {spare_blocks: 0, token_budget: 16, lazy: true}
actions:
  - submit: {request: A, tokens: 34, max_tokens: 3}
  - step: {times: 6}
  - submit: {request: B, tokens: 1, max_tokens: 3}
known_failures:
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.29,<0.30", rule: loaded-kv-correct}
