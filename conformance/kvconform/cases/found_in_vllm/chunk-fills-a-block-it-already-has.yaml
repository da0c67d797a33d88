format: 1
title: A prefill chunk completes a block without being given a new one
source: https://github.com/vllm-project/vllm/pull/54853
suite: lifecycle
setup: {token_budget: 7}
actions:
  - submit: {request: A, tokens: 8}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
