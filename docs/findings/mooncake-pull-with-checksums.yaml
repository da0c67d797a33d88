format: 1
title: The decode engine gets no checksums, and fails a correct load
subject: vllm:MooncakePullConnector
vllm: 0.36.0
suite: lifecycle
setup: {groups: [{block_size: 16}], kv_checksum: true}
actions:
  - submit: {request: A, tokens: 40}
