format: 1
title: A drafter cuts the local hit within a block, no local state is near, and the tier has more
source: https://github.com/vllm-project/vllm/issues/53505
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, state: true}]
  match_unit: 2
  draft_tokens: 1
actions:
  - submit: {request: A, tokens: 29}
  - step: {times: 12}
  - reset
  - submit: {request: B, tokens: 29, prefix: A, shared: 16}
  - step: {times: 12}
  - submit: {request: C, tokens: 29, prefix: A}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.26,<0.28", rule: no-crash-on-legal-input}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.26,<0.27", rule: loaded-kv-correct}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.27,<0.28", rule: no-crash-on-legal-input}
