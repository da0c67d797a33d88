format: 1
title: A session's turn ends at a stop token, which the step in flight has put into its state
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, state: true}]
  async_scheduling: true
actions:
  - submit: {request: A, tokens: 1, stops: true, streams: true}
  - step: {times: 2}
  - append: {request: A, tokens: 1}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.26", rule: loaded-kv-correct}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.26", rule: loaded-kv-correct}
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.26", rule: loaded-kv-correct}
  - {subject: "vllm:MultiConnector", vllm: ">=0.26", rule: loaded-kv-correct}
