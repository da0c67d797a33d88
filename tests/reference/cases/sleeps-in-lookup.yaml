format: 1
suite: lifecycle
actions:
  - submit: {request: A, tokens: 9}
