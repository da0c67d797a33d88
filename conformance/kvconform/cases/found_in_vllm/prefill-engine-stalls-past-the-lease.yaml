format: 1
title: The prefill engine stalls, and frees leased blocks before it reads the heartbeats that renew them
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, state: true}]
  max_model_len: 32
  spare_blocks: 0
actions:
  - hold: {role: load}
  - submit: {request: A, tokens: 13}
  - submit: {request: B, tokens: 14}
  - submit: {request: C, tokens: 5}
  - submit: {request: D, tokens: 1}
  - wait: {seconds: 2}
  - submit: {request: E, tokens: 22}
  - stall: {side: prefill, seconds: 29}
known_failures:
  - {subject: "vllm:NixlConnector", vllm: ">=0.35", rule: loaded-kv-correct}
