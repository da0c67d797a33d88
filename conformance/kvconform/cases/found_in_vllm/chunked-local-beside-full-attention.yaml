format: 1
title: Chunked local attention beside full attention, as in Llama 4
source: https://github.com/vllm-project/vllm/issues/51150
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, attention_chunk: 8}]
actions:
  - submit: {request: A, tokens: 14}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: "<0.28", rule: no-crash-on-legal-input}
