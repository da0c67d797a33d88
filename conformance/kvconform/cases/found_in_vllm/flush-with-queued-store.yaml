format: 1
title: A flush comes while a store is still queued
suite: queue
actions:
  - hold: {role: thread}
  - store: {job: A}
  - flush: {}
known_failures:
  - {subject: "vllm:SimpleCPUOffloadConnector", rule: flush-drains-queue}
  - {subject: "ascend:simple", vllm: "<0.27", rule: flush-drains-queue}
