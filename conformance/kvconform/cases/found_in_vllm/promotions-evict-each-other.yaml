format: 1
title: A prompt on disk is longer than the CPU tier, and its promotions evict each other
suite: lifecycle
setup:
  host_blocks: 4
  disk_tier: true
actions:
  - submit: {request: A, tokens: 20, max_tokens: 3}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: ">=0.35,<0.36", rule: eventually-completes}
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.35,<0.36", rule: eventually-completes}
