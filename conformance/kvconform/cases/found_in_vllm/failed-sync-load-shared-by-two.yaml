format: 1
title: Two requests share a failed synchronous load, and one goes on before the other has recomputed it
suite: lifecycle
setup:
  sync_load: true
  chunk_limit: 12
actions:
  - submit: {request: A, tokens: 17}
  - step: {times: 12}
  - reset: {}
  - fail_load: {}
  - submit: {request: B, tokens: 17, prefix: A}
  - submit: {request: C, tokens: 17, prefix: A}
  - step: {times: 4}
known_failures:
  - {subject: "vllm:reference", vllm: "<0.36", rule: loaded-kv-correct}
