format: 1
title: A prefill is preempted while its last step is in flight
source: https://github.com/vllm-project/vllm/pull/50297
suite: lifecycle
setup:
  max_model_len: 32
  spare_blocks: 0
  chunk_limit: 5
  async_scheduling: true
actions:
  - submit: {request: B, tokens: 17, prefix: A}
  - submit: {request: C, tokens: 15, prefix: A}
  - submit: {request: D, tokens: 1}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:NixlConnector", vllm: "<0.27", rule: no-crash-on-legal-input}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.24", rule: store-after-write}
  - {subject: "ascend:simple", vllm: "==0.23.*", rule: store-after-write}
