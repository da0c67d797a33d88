format: 1
title: The decode engine stalls until the lease on the prefilled blocks has run out
suite: lifecycle
setup:
  max_model_len: 32
  spare_blocks: 0
actions:
  - submit: {request: A, tokens: 20}
  - submit: {request: B, tokens: 24}
  - stall: {side: decode, seconds: 45}
known_failures:
  - {subject: "vllm:NixlConnector", vllm: "<0.35", rule: loaded-kv-correct}
