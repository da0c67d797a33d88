format: 1
title: A request is aborted with its last block allocated but only partly computed
suite: lifecycle
setup: {token_budget: 7}
actions:
  - submit: {request: A, tokens: 16}
  - step: {times: 2}
  - abort: {request: A}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: "==0.26.*", rule: store-only-valid-kv}
