format: 1
title: After a failed load, a save is planned for a request that the step has no block table for
source: https://github.com/vllm-project/vllm/pull/54853
suite: lifecycle
setup: {max_model_len: 32, spare_blocks: 0}
actions:
  - submit: {request: A, tokens: 5}
  - step: {times: 12}
  - reset: {}
  - fail_load: {}
  # C grows by a block while B's load fails, so that B no longer fits.
  - submit: {request: C, tokens: 3, max_tokens: 8}
  - submit: {request: B, tokens: 25, prefix: A}
  - step: {times: 4}
known_failures:
  - {subject: "reference:save-without-block-table", rule: no-crash-on-legal-input}
  - {subject: "vllm:MooncakeStoreConnector", vllm: "<0.22", rule: failure-in-time}
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.28,<0.29", rule: eventually-completes}
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
