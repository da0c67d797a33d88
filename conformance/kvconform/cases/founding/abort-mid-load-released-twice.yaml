format: 1
title: A request aborted mid-load is reported as both received and sent
source: https://github.com/vllm-project/vllm/pull/43371
suite: lifecycle
actions:
  - submit: {request: A, tokens: 9, max_tokens: 3}
  - step: {times: 12}
  - reset: {}
  - submit: {request: B, tokens: 17, prefix: A}
  - step: {}
  - abort: {request: B}
known_failures:
  - {subject: "reference:double-release", rule: one-release-per-request}
  - {subject: "vllm:MooncakeStoreConnector", vllm: "<0.22", rule: one-release-per-request}
  - {subject: "vllm:MultiConnector", vllm: "<0.27", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.27,<0.28", rule: one-release-per-request}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.27", rule: no-crash-on-legal-input}
