format: 1
title: The engine is killed, and the next one starts beside what it left in /dev/shm
source: https://github.com/vllm-project/vllm/issues/51579
suite: lifecycle
actions:
  - submit: {request: A, tokens: 9}
  - step: {times: 3}
  - kill
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: ">=0.27,<0.29", rule: no-leak-at-rest}
