format: 1
title: Two sessions keep their blocks while they wait, and the next input of neither fits
suite: lifecycle
setup:
  max_model_len: 32
  spare_blocks: 0
actions:
  - submit: {request: A, tokens: 16, streams: true}
  - submit: {request: B, tokens: 16, streams: true}
  - step: {times: 3}
  - append: {request: A, tokens: 3}
  - append: {request: B, tokens: 3}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.21", rule: eventually-completes}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.21", rule: eventually-completes}
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.21", rule: eventually-completes}
  - {subject: "vllm:MultiConnector", vllm: ">=0.21", rule: eventually-completes}
