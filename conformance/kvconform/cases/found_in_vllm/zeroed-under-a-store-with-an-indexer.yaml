format: 1
title: An indexer's keys have another dtype, so blocks are zeroed, before their stores have been flushed
suite: lifecycle
setup:
  mla: true
  head_size: 36
  indexer_bytes: 16
  max_model_len: 48
  spare_blocks: 0
  chunk_limit: 12
actions:
  - submit: {request: A, tokens: 28}
  - submit: {request: B, tokens: 19, max_tokens: 3}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.34,<0.36", rule: store-only-valid-kv}
  - {subject: "vllm:MultiConnector", vllm: ">=0.35,<0.36", rule: source-kept-until-read}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "==0.29.0", rule: no-crash-on-legal-input}
  - {subject: "ascend:simple", vllm: ">=0.35", rule: store-only-valid-kv}
