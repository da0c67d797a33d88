format: 1
suite: lifecycle
actions:
- submit: {request: A, tokens: 4, max_tokens: 2}
- step: {}
- reset: {external: true, running: true}
