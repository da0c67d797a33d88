format: 1
title: A block is read as soon as its load, which is held back, is reported
suite: queue
actions:
  - store: {job: A}
  - poll: {}
  - poll: {}
  # Takes the block that A has left, so that only a load can bring A's bytes back.
  - store: {job: B}
  - poll: {}
  - poll: {}
  - hold: {role: load}
  - load: {job: C, source: A}
  - poll: {}
known_failures:
  - {subject: "reference:load-done-when-launched", rule: recv-after-data}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.24", rule: store-after-write}
  - {subject: "ascend:simple", vllm: "==0.23.*", rule: store-after-write}
