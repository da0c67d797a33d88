format: 1
title: A Mamba state is moved into a block whose store has not been flushed
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, state: true}]
  max_model_len: 32
  spare_blocks: 0
actions:
  - submit: {request: A, tokens: 16}
  - submit: {request: B, tokens: 29}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.26,<0.29", rule: loaded-kv-correct}
  - {subject: "vllm:MultiConnector", vllm: "<0.29", rule: loaded-kv-correct}
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:MultiConnector", vllm: ">=0.32,<0.36", rule: source-kept-until-read}
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.32,<0.36", rule: source-kept-until-read}
  - {subject: "ascend:simple", vllm: ">=0.35", rule: source-kept-until-read}
