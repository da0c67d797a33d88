format: 1
title: One step lists a request as preempted by a reset and gives it a load
suite: lifecycle
actions:
  - submit: {request: A, tokens: 4, max_tokens: 4}
  - step: {times: 3}
  - reset: {running: true}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.26,<0.35", rule: recv-exactly-once}
  - {subject: "vllm:MultiConnector", vllm: "<0.33", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.33", rule: no-crash-on-legal-input}
