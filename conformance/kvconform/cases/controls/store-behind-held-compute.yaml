format: 1
title: A store is submitted while the compute that it reads is held back
suite: queue
actions:
  - hold: {role: compute}
  - store: {job: A}
  - poll: {}
known_failures:
  - {subject: "reference:store-without-wait", rule: store-after-write}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.24", rule: store-after-write}
  - {subject: "ascend:simple", vllm: "==0.23.*", rule: store-after-write}
