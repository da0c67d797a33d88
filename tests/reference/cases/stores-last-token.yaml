format: 1
suite: lifecycle
setup: {offload_decode: true}
actions:
- submit: {request: A, tokens: 1, max_tokens: 15}
