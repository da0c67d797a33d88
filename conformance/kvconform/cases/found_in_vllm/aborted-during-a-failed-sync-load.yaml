format: 1
title: A request is aborted while its synchronous load fails, and the unloaded blocks stay cached
suite: lifecycle
setup:
  sync_load: true
actions:
  - submit: {request: A, tokens: 9}
  - step: {times: 12}
  - reset: {}
  - fail_load: {}
  - submit: {request: B, tokens: 9, prefix: A}
  - abort: {request: B, mid_step: true}
  - submit: {request: C, tokens: 9, prefix: A}
known_failures:
  - {subject: "vllm:reference", rule: store-only-valid-kv}
