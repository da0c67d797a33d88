format: 1
title: The whole prompt is hit, and its last token is computed again from an empty buffer
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, circular: true}]
actions:
  - submit: {request: A, tokens: 8}
  - step: {times: 6}
  - reset
  - submit: {request: B, tokens: 8, prefix: A}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.35", rule: loaded-kv-correct}
  - {subject: "vllm:MultiConnector", vllm: ">=0.35", rule: loaded-kv-correct}
  - {subject: "ascend:simple", vllm: ">=0.35", rule: loaded-kv-correct}
