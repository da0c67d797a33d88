format: 1
title: Two resets of the external cache with a store in flight
suite: lifecycle
actions:
  - submit: {request: A, tokens: 4}
  - step: {}
  - reset: {external: true}
  - reset: {external: true}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: "<0.34", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.34", rule: no-crash-on-legal-input}
