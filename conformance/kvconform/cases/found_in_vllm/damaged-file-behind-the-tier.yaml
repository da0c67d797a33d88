format: 1
title: A file of the disk tier is listed, but cannot be read
source: https://github.com/vllm-project/vllm/issues/49176
suite: lifecycle
setup:
  disk_tier: true
actions:
  - submit: {request: A, tokens: 9}
  - step: {times: 20}
  - reset: {external: true}
  - step: {times: 4}
  - damage: {}
  - submit: {request: B, tokens: 9, prefix: A}
