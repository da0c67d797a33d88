format: 1
title: The engine is killed, and its tiers have a file in /dev/shm
source: https://github.com/vllm-project/vllm/issues/57303
suite: lifecycle
setup:
  disk_tier: true
actions:
  - submit: {request: A, tokens: 9}
  - step: {times: 3}
  - kill
known_failures:
  - {subject: "vllm:OffloadingConnector", rule: no-leak-at-rest}
