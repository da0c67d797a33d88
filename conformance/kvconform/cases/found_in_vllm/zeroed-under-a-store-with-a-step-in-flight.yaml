format: 1
title: Under asynchronous scheduling, a block is zeroed before its store has been flushed
suite: lifecycle
setup:
  groups: [{block_size: 16, state: true}, {block_size: 16}]
  max_model_len: 48
  spare_blocks: 0
  host_blocks: 2
  async_scheduling: true
  retention: true
actions:
  - submit: {request: A, tokens: 17}
  - submit: {request: B, tokens: 16, max_tokens: 4}
  - submit: {request: C, tokens: 17}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: ">=0.32,<0.36", rule: source-kept-until-read}
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.32,<0.36", rule: source-kept-until-read}
  - {subject: "ascend:simple", vllm: ">=0.35", rule: source-kept-until-read}
