format: 1
title: A prompt ends where a chunk of local attention does
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, attention_chunk: 8}]
actions:
  - submit: {request: A, tokens: 8}
known_failures:
  - {subject: "vllm:NixlConnector", vllm: "<0.36", rule: no-crash-on-legal-input}
  - {subject: "vllm:NixlConnector", vllm: ">=0.36", rule: loaded-kv-correct}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.28", rule: no-crash-on-legal-input}
