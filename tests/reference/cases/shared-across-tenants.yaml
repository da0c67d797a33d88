format: 1
suite: lifecycle
actions:
- submit: {request: A, tokens: 4}
- step: {times: 2}
- submit: {request: B, tokens: 5, prefix: A, salt: x}
