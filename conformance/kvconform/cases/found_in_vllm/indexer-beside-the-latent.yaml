format: 1
title: Pages of two sizes in one group, MLA's latent and an indexer's keys, as in DeepSeek V3.2
source: https://github.com/vllm-project/vllm/pull/54756
suite: lifecycle
setup:
  mla: true
  head_size: 36
  indexer_bytes: 16
actions:
  - submit: {request: A, tokens: 14}
known_failures:
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "==0.29.0", rule: no-crash-on-legal-input}
