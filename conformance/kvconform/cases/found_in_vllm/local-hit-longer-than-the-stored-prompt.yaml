format: 1
title: A preempted request has more tokens on the device than its stored prompt has
suite: lifecycle
setup:
  max_model_len: 32
  spare_blocks: 0
  chunk_limit: 5
actions:
  - submit: {request: B, tokens: 1, prefix: A}
  - submit: {request: C, tokens: 1, max_tokens: 9}
  - submit: {request: D, tokens: 15, max_tokens: 9, prefix: B, stops: true}
known_failures:
  - {subject: "vllm:ExampleConnector", rule: lookup-shape}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
