format: 1
title: A stored prompt is sent again under another cache salt
source: https://github.com/vllm-project/vllm/issues/53495
suite: lifecycle
actions:
  - submit: {request: A, tokens: 9, salt: x}
  - step: {times: 8}
  - submit: {request: B, tokens: 9, prefix: A, salt: y}
known_failures:
  - {subject: "vllm:ExampleConnector", rule: keys-isolate-tenants}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
