format: 1
suite: lifecycle
setup: {sync_load: true}
actions:
- submit: {request: A, tokens: 4, max_tokens: 2}
- step: {}
- reset: {running: true}
