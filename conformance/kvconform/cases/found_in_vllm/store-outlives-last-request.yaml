format: 1
title: The last request ends while a store still holds its blocks
suite: lifecycle
actions:
  - hold: {role: store}
  - submit: {request: A, tokens: 4, max_tokens: 2}
  - step: {times: 3}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: "<0.22", rule: keeps-engine-awake}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.30", rule: keeps-engine-awake}
  - {subject: "ascend:simple", vllm: "<0.27", rule: keeps-engine-awake}
