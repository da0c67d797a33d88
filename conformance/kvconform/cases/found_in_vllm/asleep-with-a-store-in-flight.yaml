format: 1
title: The engine is put to sleep under a running request, whose store is held back
suite: lifecycle
actions:
  - hold: {role: store}
  - submit: {request: A, tokens: 17, max_tokens: 9}
  - step
  - sleep
  - step: {times: 2}
  - release: {role: store}
  - step: {times: 4}
  - resume
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.26,<0.33", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.26,<0.27", rule: no-crash-on-legal-input}
  - {subject: "vllm:MooncakeStoreConnector", vllm: "<0.22", rule: loaded-kv-correct}
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.22,<0.23", rule: eventually-completes}
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.26,<0.35", rule: recv-exactly-once}
