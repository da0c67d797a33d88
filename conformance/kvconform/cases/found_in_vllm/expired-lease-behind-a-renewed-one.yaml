format: 1
title: A lease runs out while an older one is being renewed
source: https://github.com/vllm-project/vllm/issues/58222
suite: lifecycle
actions:
  - hold: {role: load}
  - submit: {request: A, tokens: 9}
  - step: {times: 4}
  - submit: {request: B, tokens: 9}
  - abort: {request: B, error: true}
  - wait: {seconds: 60}
