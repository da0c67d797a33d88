format: 1
title: Two connectors have a prompt, and the first one loads it
source: https://github.com/vllm-project/vllm/pull/54643
suite: lifecycle
actions:
  - submit: {request: A, tokens: 9}
  - step: {times: 12}
  - reset: {}
  - submit: {request: B, tokens: 17, prefix: A}
