format: 1
title: A prefill chunk ends within a block, which NIXL copies to its host buffer only that once
subject: vllm:NixlConnector
vllm: 0.36.0
kv_transfer_config: {kv_connector: NixlConnector, kv_buffer_device: cpu}
suite: lifecycle
setup:
  groups: [{block_size: 16}]
  max_model_len: 4096
  token_budget: 2048
  max_running: 256
  async_scheduling: true
  on_load_failure: fail
actions:
  - submit: {request: A, tokens: 5}
  - submit: {request: B, tokens: 2100}
