format: 1
title: A store is launched while the step that writes its block is still queued
source: https://github.com/vllm-project/vllm/issues/45704
suite: lifecycle
setup:
  async_scheduling: true
actions:
  - hold: {role: compute}
  - submit: {request: A, tokens: 9, max_tokens: 8}
  - step: {times: 6}
