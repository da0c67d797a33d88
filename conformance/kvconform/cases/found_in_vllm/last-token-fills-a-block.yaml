format: 1
title: The last token, which is sampled but never computed, would complete a block
suite: lifecycle
setup: {offload_decode: true}
actions:
  - submit: {request: A, tokens: 2, max_tokens: 2}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: "<0.30", rule: loaded-kv-correct}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.30", rule: store-only-valid-kv}
