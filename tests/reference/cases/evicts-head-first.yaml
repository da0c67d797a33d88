format: 1
suite: lifecycle
setup: {host_blocks: 6}
actions:
- submit: {request: A, tokens: 8}
- step: {times: 2}
- submit: {request: B, tokens: 20}
- step: {times: 2}
- reset: {}
- submit: {request: C, tokens: 5, prefix: A}
