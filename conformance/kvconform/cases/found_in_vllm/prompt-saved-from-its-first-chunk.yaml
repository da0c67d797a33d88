format: 1
title: A whole prompt is saved in its first step, however little that step computes
suite: lifecycle
setup:
  groups: [{block_size: 16}]
  token_budget: 8
actions:
  - submit: {request: A, tokens: 18}
  - step: {times: 6}
  - reset: {}
  - submit: {request: B, tokens: 18, prefix: A}
known_failures:
  - {subject: "vllm:ExampleConnector", rule: loaded-kv-correct}
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
