format: 1
title: The block of a boundary state is freed and reused in the step that offers it for saving
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, state: true}]
  max_model_len: 48
  spare_blocks: 6
  draft_tokens: 2
  match_unit: 2
  offload_decode: true
actions:
  - submit: {request: C, tokens: 1, max_tokens: 16, prefix: A}
  - submit: {request: F, tokens: 14, max_tokens: 12, prefix: E, adapter: "y"}
  - submit: {request: G, tokens: 8, max_tokens: 12, prefix: C, salt: "y"}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.26,<0.29", rule: loaded-kv-correct}
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.34", rule: loaded-kv-correct}
  - {subject: "vllm:MultiConnector", vllm: "<0.29", rule: loaded-kv-correct}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.34,<0.36", rule: source-kept-until-read}
  - {subject: "vllm:MultiConnector", vllm: ">=0.36", rule: loaded-kv-correct}
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.26,<0.29", rule: loaded-kv-correct}
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.34,<0.36", rule: source-kept-until-read}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.26,<0.28", rule: loaded-kv-correct}
  - {subject: "ascend:simple", vllm: ">=0.35", rule: source-kept-until-read}
