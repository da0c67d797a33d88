format: 1
title: One stage of a pipeline has more layers than the first, and the host tier fills
source: https://github.com/vllm-project/vllm/issues/50821
suite: lifecycle
setup:
  stages: 3
  layers: 4
  host_blocks: 4
actions:
  - submit: {request: A, tokens: 17}
  - step: {times: 12}
  - submit: {request: B, tokens: 33}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.28,<0.35", rule: loaded-kv-correct}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.29,<0.33", rule: no-crash-on-legal-input}
