format: 1
title: The decode engine looks up a block that has no hash yet
subject: vllm:NixlConnector
vllm: 0.36.0
suite: lifecycle
setup: {groups: [{block_size: 16}, {block_size: 16, state: true}], draft_tokens: 2, multi_module_draft: true}
actions:
  - submit: {request: A, tokens: 33}
