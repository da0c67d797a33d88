format: 1
title: A request that sleep preempted is stored from memory that sleep released
suite: lifecycle
setup: {token_budget: 7, store_trigger: on_preemption}
actions:
  - submit: {request: A, tokens: 2, max_tokens: 6}
  - submit: {request: B, tokens: 12, max_tokens: 4}
  - step: {times: 5}
  - sleep
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.36", rule: store-only-valid-kv}
  - {subject: "vllm:MultiConnector", vllm: ">=0.36", rule: loaded-kv-correct}
