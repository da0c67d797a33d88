format: 1
title: Lazy stores pin the blocks that are next to be evicted, so one behind them goes instead
suite: lifecycle
setup:
  max_model_len: 48
  spare_blocks: 0
  token_budget: 7
  lazy: true
actions:
  - submit: {request: A, tokens: 33, max_tokens: 4}
  - submit: {request: B, tokens: 13}
known_failures:
  - {subject: "vllm:SimpleCPUOffloadConnector", rule: computed-is-stored}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.29", rule: keeps-engine-awake}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.29,<0.30", rule: no-leak-at-rest}
  - {subject: "ascend:simple", vllm: "<0.27", rule: computed-is-stored}
  - {subject: "ascend:simple", vllm: "<0.27", rule: keeps-engine-awake}
