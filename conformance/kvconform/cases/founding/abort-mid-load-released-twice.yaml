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
  # This release cannot abort a request that has fewer blocks than its prompt needs.
  - {subject: "vllm:OffloadingConnector", vllm: "==0.26.*", rule: no-crash-on-legal-input}
  - {subject: "reference:double-release", rule: one-release-per-request}
  - {subject: "vllm:MooncakeStoreConnector", vllm: "==0.21.*", rule: one-release-per-request}
