format: 1
suite: lifecycle
setup: {max_model_len: 48, spare_blocks: 2, async_scheduling: true}
actions:
- submit: {request: A, tokens: 16}
- hold: {role: compute}
- submit: {request: B, tokens: 33, max_tokens: 10}
- submit: {request: C, tokens: 21, prefix: A}
- step: {times: 11}
- abort: {request: B}
- step: {}
