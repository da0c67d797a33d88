format: 1
title: A sliding window is one token longer than a whole number of blocks
suite: stores
setup:
  groups: [{block_size: 8}, {block_size: 4, window: 5}]
actions:
  - submit: {request: A, tokens: 9}
  - step: {times: 4}
  - submit: {request: B, tokens: 9, prefix: A}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.30", rule: matches-local-hits}
  - {subject: "ascend:simple", vllm: ">=0.35", rule: matches-local-hits}
