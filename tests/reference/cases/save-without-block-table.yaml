format: 1
suite: lifecycle
setup: {async_scheduling: true}
actions:
- submit: {request: A, tokens: 4}
- step: {times: 4}
- reset: {}
- submit: {request: B, tokens: 5, prefix: A, stops: true}
- fail_load: {}
- step: {times: 5}
