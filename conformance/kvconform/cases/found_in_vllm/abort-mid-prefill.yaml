format: 1
title: A request is aborted with its last block allocated but only partly computed
suite: lifecycle
setup: {token_budget: 7}
actions:
  - submit: {request: A, tokens: 16}
  - step: {times: 2}
  - abort: {request: A}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: "<0.27", rule: loaded-kv-correct}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.27", rule: store-only-valid-kv}
