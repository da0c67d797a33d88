format: 1
title: After a failed load, a save is planned for a request that the step has no block table for
source: https://github.com/vllm-project/vllm/pull/54853
suite: lifecycle
setup: {token_budget: 4}
actions:
  - submit: {request: A, tokens: 9, max_tokens: 3}
  - step: {times: 12}
  - reset: {}
  - fail_load: {}
  - submit: {request: B, tokens: 17, prefix: A}
  # C takes the whole token budget of the step that follows the failure.
  - submit: {request: C, tokens: 40}
  - step: {times: 3}
known_failures:
  - {subject: "reference:save-without-block-table", rule: no-crash-on-legal-input}
  - {subject: "ascend:simple", vllm: "==0.23.*", rule: roles-share-nothing}
