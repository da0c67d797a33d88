format: 1
title: A request waits for a remote read, but has no block to read into
source: https://github.com/vllm-project/vllm/pull/56640
suite: lifecycle
setup:
  groups: [{block_size: 4, attention_chunk: 8}]
actions:
  - submit: {request: A, tokens: 8}
known_failures:
  - {subject: "vllm:NixlConnector", vllm: "<0.29", rule: no-crash-on-legal-input}
  - {subject: "vllm:NixlConnector", vllm: ">=0.29,<0.30", rule: recv-exactly-once}
  - {subject: "vllm:NixlConnector", vllm: ">=0.30", rule: loaded-kv-correct}
