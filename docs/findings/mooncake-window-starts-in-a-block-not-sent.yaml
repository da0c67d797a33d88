format: 1
title: The last prompt token is computed again, and its window starts in a block that was not sent
subject: vllm:MooncakeConnector
vllm: 0.36.0
suite: lifecycle
setup: {groups: [{block_size: 16}, {block_size: 16, window: 128}], max_model_len: 512}
actions:
  - submit: {request: A, tokens: 255}
