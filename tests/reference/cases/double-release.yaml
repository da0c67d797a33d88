format: 1
suite: lifecycle
actions:
- submit: {request: A, tokens: 4}
- step: {times: 2}
- reset: {}
- submit: {request: B, tokens: 5, prefix: A}
- abort: {request: B, mid_step: true}
