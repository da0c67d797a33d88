format: 1
title: A request is aborted before it has any blocks
source: https://github.com/vllm-project/vllm/issues/49118
suite: lifecycle
actions:
  - submit: {request: A, tokens: 4}
  - abort: {request: A}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: "==0.26.*", rule: no-crash-on-legal-input}
  - {subject: "vllm:MooncakeStoreConnector", vllm: "==0.21.*", rule: no-crash-on-legal-input}
