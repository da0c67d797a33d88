format: 1
title: A synchronous load of a Mamba state takes a block that admission did not count
suite: lifecycle
setup:
  groups: [{block_size: 8}, {block_size: 8, state: true}]
  max_model_len: 32
  spare_blocks: 2
  offload_decode: true
  sync_load: true
actions:
  - submit: {request: A, tokens: 1, max_tokens: 24}
  - step: {times: 26}
  - reset: {}
  - submit: {request: B, tokens: 25, prefix: A}
  - submit: {request: C, tokens: 17, prefix: A}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: ">=0.33,<0.36", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.33,<0.36", rule: no-crash-on-legal-input}
  - {subject: "vllm:reference", vllm: "<0.28", rule: loaded-kv-correct}
  - {subject: "vllm:reference", vllm: ">=0.28,<0.36", rule: no-crash-on-legal-input}
  - {subject: "ascend:simple", vllm: ">=0.35", rule: no-crash-on-legal-input}
