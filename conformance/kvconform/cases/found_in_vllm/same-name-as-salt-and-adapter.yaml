format: 1
title: A cache salt and a LoRA adapter of one name share their first block
source: https://github.com/vllm-project/vllm/issues/44701
suite: lifecycle
actions:
  - submit: {request: A, tokens: 4, adapter: x}
  - step: {}
  - submit: {request: B, tokens: 5, prefix: A, salt: x}
known_failures:
  - {subject: "vllm:ExampleConnector", vllm: "<0.31", rule: lookup-shape}
  - {subject: "vllm:ExampleConnector", vllm: ">=0.31", rule: keys-isolate-tenants}
  - {subject: "vllm:MooncakeStoreConnector", vllm: "<0.31", rule: keys-isolate-tenants}
  - {subject: "vllm:MultiConnector", vllm: "<0.31", rule: keys-isolate-tenants}
  - {subject: "vllm:NixlConnector", vllm: "<0.31", rule: keys-isolate-tenants}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.31", rule: keys-isolate-tenants}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.31", rule: keys-isolate-tenants}
  - {subject: "vllm:reference", vllm: "<0.31", rule: keys-isolate-tenants}
  - {subject: "ascend:simple", vllm: "<0.27", rule: keys-isolate-tenants}
