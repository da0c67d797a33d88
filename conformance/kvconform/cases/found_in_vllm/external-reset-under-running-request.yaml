format: 1
title: After an external reset, a running request's window blocks have long been reused
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 8, window: 5}]
  retention: true
actions:
  - submit: {request: A, tokens: 21, max_tokens: 3}
  - submit: {request: B, tokens: 15, max_tokens: 2}
  - step: {times: 2}
  - reset: {external: true}
  - submit: {request: C, tokens: 1, prefix: A}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.29,<0.36", rule: loaded-kv-correct}
  - {subject: "ascend:simple", vllm: ">=0.35", rule: loaded-kv-correct}
