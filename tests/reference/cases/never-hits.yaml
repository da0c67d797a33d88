format: 1
suite: stores
actions:
- submit: {request: A, tokens: 4}
