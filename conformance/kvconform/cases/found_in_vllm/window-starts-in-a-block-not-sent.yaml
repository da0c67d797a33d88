format: 1
title: The last prompt token is computed again, and its window starts in a block that was not sent
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, window: 6}]
actions:
  - submit: {request: A, tokens: 13}
known_failures:
  - {subject: "vllm:MultiConnector", vllm: ">=0.29,<0.30", rule: no-crash-on-legal-input}
  - {subject: "vllm:NixlConnector", rule: loaded-kv-correct}
