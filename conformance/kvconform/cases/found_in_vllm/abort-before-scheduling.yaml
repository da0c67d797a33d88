format: 1
title: A request is aborted before it has any blocks
source: https://github.com/vllm-project/vllm/issues/49118
suite: lifecycle
actions:
  - submit: {request: A, tokens: 4}
  - abort: {request: A}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: "<0.22", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: "<0.27", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.27", rule: no-crash-on-legal-input}
