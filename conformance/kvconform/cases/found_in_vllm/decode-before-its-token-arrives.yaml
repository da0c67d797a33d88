format: 1
title: The first stage of a pipeline decodes before it has received the last sampled token
suite: lifecycle
setup: {layers: 3, stages: 3}
actions:
  - submit: {request: A, tokens: 1, max_tokens: 2}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.35", rule: loaded-kv-correct}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.35", rule: loaded-kv-correct}
  - {subject: "vllm:reference", vllm: ">=0.35", rule: loaded-kv-correct}
