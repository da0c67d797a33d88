format: 1
suite: lifecycle
setup: {chunk_limit: 5}
actions:
- submit: {request: A, tokens: 8}
