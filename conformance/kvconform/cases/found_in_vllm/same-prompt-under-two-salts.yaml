format: 1
title: A stored prompt is sent again under another cache salt
source: https://github.com/vllm-project/vllm/issues/53495
suite: lifecycle
actions:
  - submit: {request: A, tokens: 9, salt: x}
  - step: {times: 8}
  - submit: {request: B, tokens: 9, prefix: A, salt: y}
