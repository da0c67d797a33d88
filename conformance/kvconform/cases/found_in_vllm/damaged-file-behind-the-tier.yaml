format: 1
title: A file of the disk tier is listed, but cannot be read
source: https://github.com/vllm-project/vllm/issues/49176
suite: lifecycle
setup:
  disk_tier: true
actions:
  - submit: {request: A, tokens: 9}
  - step: {times: 20}
  - reset: {external: true}
  - step: {times: 4}
  - damage: {}
  - submit: {request: B, tokens: 9, prefix: A}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: "<0.28", rule: eventually-completes}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.28", rule: eventually-completes}
