format: 1
title: Two connectors have a prompt, and the first one loads it
source: https://github.com/vllm-project/vllm/pull/54643
suite: lifecycle
actions:
  - submit: {request: A, tokens: 9}
  - step: {times: 12}
  - reset: {}
  - submit: {request: B, tokens: 17, prefix: A}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
