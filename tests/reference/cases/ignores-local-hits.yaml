format: 1
suite: lifecycle
setup:
  groups:
  - {block_size: 16}
  host_blocks: 4
  token_budget: 7
actions:
- submit: {request: A, tokens: 32}
- submit: {request: B, tokens: 32}
- step: {times: 11}
- submit: {request: C, tokens: 32, max_tokens: 6, prefix: A}
- step: {times: 3}
- submit: {request: D, tokens: 33}
- step: {times: 40}
- reset: {}
- submit: {request: E, tokens: 33, max_tokens: 2, prefix: C}
