format: 1
title: Chunked prefill stores window chunks at each step's frontier
source: https://github.com/vllm-project/vllm/pull/54362
suite: stores
setup:
  groups: [{block_size: 32}, {block_size: 4, window: 8}]
  token_budget: 12
actions:
  - submit: {request: A, tokens: 85}
  - step: {times: 12}
  # The frontier of an aborted prefill is final, so its window is stored, exactly once.
  - submit: {request: B, tokens: 85}
  - step: {times: 4}
  - abort: {request: B}
known_failures:
  - {subject: "reference:frontier-as-horizon", rule: stores-are-reachable}
  - {subject: "vllm:MultiConnector", vllm: "<0.27", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.27", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.27,<0.30", rule: stores-are-reachable}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.24", rule: no-leak-at-rest}
  - {subject: "ascend:simple", vllm: "==0.23.*", rule: no-leak-at-rest}
