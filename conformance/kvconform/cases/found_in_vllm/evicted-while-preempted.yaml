format: 1
title: A preempted request computes again what has left both tiers
suite: lifecycle
setup:
  max_model_len: 32
  spare_blocks: 0
  host_blocks: 6
  offload_decode: true
actions:
  - submit: {request: A, tokens: 8, max_tokens: 23}
  - submit: {request: B, tokens: 8, max_tokens: 11}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.30", rule: store-only-valid-kv}
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.31,<0.33", rule: computed-is-stored}
