format: 1
suite: lifecycle
setup: {max_model_len: 48, spare_blocks: 0}
actions:
- submit: {request: A, tokens: 32}
- submit: {request: B, tokens: 17, prefix: A, skips_cache: true}
