format: 1
title: A stage with more layers has fewer host blocks than the scheduler hands out
source: https://github.com/vllm-project/vllm/issues/50821
suite: lifecycle
setup:
  stages: 3
  layers: 4
  head_size: 256
  host_blocks: 4
actions:
  - submit: {request: A, tokens: 17}
  - step: {times: 12}
  - submit: {request: B, tokens: 33}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: "<0.36", rule: no-crash-on-legal-input}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.33", rule: no-crash-on-legal-input}
  - {subject: "ascend:simple", vllm: ">=0.23", rule: no-crash-on-legal-input}
