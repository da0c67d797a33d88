format: 1
title: A load of a nearly longest prompt is never admitted
subject: vllm:NixlConnector
vllm: 0.36.0
suite: lifecycle
setup: {max_model_len: 32, spare_blocks: 0, draft_tokens: 2}
actions:
  - submit: {request: A, tokens: 29}
