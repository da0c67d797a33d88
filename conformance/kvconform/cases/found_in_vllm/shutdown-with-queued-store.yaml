format: 1
title: Shutdown comes while a store is still queued
suite: queue
actions:
  - hold: {role: thread}
  - store: {job: A}
  - shutdown: {}
known_failures:
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.24", rule: store-after-write}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.24,<0.35", rule: no-leak-at-rest}
  - {subject: "ascend:simple", vllm: ">=0.24,<0.27", rule: no-leak-at-rest}
  - {subject: "ascend:simple", vllm: "==0.23.*", rule: store-after-write}
