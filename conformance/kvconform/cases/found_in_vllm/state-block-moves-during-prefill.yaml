format: 1
title: Mamba states of a long prefill are stored from blocks that have moved on
source: https://github.com/vllm-project/vllm/pull/51358
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, state: true}]
  token_budget: 10
  draft_tokens: 2
actions:
  - submit: {request: A, tokens: 29}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.26,<0.29", rule: loaded-kv-correct}
  - {subject: "vllm:MultiConnector", vllm: "<0.29", rule: loaded-kv-correct}
