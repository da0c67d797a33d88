format: 1
title: One of two reads for a request fails while the other is under way
source: https://github.com/vllm-project/vllm/pull/56104
suite: lifecycle
setup:
  ranks: 2
  single_decoder: true
actions:
  - hold: {role: load}
  - fail_load: {}
  - submit: {request: A, tokens: 9}
  - step: {times: 8}
known_failures:
  - {subject: "vllm:NixlConnector", vllm: ">=0.29,<0.30", rule: recv-after-data}
