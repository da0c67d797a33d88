format: 1
title: A loaded request holds its blocks behind a more urgent one that cannot fit
source: https://github.com/vllm-project/vllm/pull/57841
suite: lifecycle
setup: {max_model_len: 32, spare_blocks: 0, priority: true}
actions:
  - submit: {request: A, tokens: 5, max_tokens: 3}
  - step: {times: 8}
  - reset: {}
  - submit: {request: B, tokens: 5, prefix: A, priority: 1}
  - step: {}
  - submit: {request: C, tokens: 29}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: "<0.31", rule: eventually-completes}
  - {subject: "vllm:MultiConnector", vllm: "<0.29", rule: eventually-completes}
  - {subject: "vllm:MultiConnector", vllm: ">=0.30,<0.31", rule: eventually-completes}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:NixlConnector", vllm: "<0.31", rule: eventually-completes}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.31", rule: eventually-completes}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.31", rule: eventually-completes}
  - {subject: "vllm:reference", vllm: "<0.31", rule: eventually-completes}
  - {subject: "ascend:simple", vllm: "<0.27", rule: eventually-completes}
