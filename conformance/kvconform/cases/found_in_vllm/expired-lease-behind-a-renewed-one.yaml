format: 1
title: A lease runs out while an older one is being renewed
source: https://github.com/vllm-project/vllm/issues/58222
suite: lifecycle
actions:
  - hold: {role: load}
  - submit: {request: A, tokens: 9}
  - step: {times: 4}
  - submit: {request: B, tokens: 9}
  - abort: {request: B, error: true}
  - wait: {seconds: 60}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: "<0.22", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: "<0.27", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:NixlConnector", vllm: "<0.31", rule: prompt-release}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.27", rule: no-crash-on-legal-input}
