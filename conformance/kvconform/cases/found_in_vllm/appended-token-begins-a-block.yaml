format: 1
title: The token that a proxy appends to the prompt begins a block
source: https://github.com/vllm-project/vllm/pull/50558
suite: lifecycle
setup: {appends_first_token: true}
actions:
  - submit: {request: A, tokens: 8, max_tokens: 3}
known_failures:
  - {subject: "vllm:NixlConnector", vllm: ">=0.26,<0.35", rule: no-crash-on-legal-input}
