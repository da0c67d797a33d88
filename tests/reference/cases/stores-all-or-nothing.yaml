format: 1
suite: lifecycle
setup: {host_blocks: 6}
actions:
- submit: {request: A, tokens: 28}
