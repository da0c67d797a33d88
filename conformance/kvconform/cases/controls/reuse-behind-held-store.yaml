format: 1
title: A block is reused as soon as its store, which is held back, is reported
suite: queue
actions:
  - hold: {role: store}
  - store: {job: A}
  - poll: {}
  - poll: {}
  - store: {job: B}
known_failures:
  - {subject: "reference:early-free", rule: source-kept-until-read}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.24", rule: store-after-write}
  - {subject: "ascend:simple", vllm: "==0.23.*", rule: store-after-write}
