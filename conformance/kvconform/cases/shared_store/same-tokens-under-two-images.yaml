format: 1
title: Two prompts have the same tokens, and different images
suite: lifecycle
setup: {multimodal: true}
actions:
  - submit: {request: A, tokens: 33, image: cat}
  - step: {times: 8}
  - submit: {request: B, tokens: 33, prefix: A, image: dog}
