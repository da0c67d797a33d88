format: 1
title: A Mamba state is moved to its running block before a synchronous load has brought it
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, state: true}]
  sync_load: true
actions:
  - submit: {request: A, tokens: 4}
  - step: {times: 4}
  - reset: {}
  - submit: {request: B, tokens: 5, prefix: A}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: ">=0.33,<0.36", rule: loaded-kv-correct}
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.33,<0.36", rule: loaded-kv-correct}
  - {subject: "vllm:reference", rule: loaded-kv-correct}
  - {subject: "ascend:simple", vllm: ">=0.35", rule: sync-load-before-use}
