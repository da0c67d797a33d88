format: 1
title: A queued store's compute-done event is recorded again for the next store
source: vllm-hust pull request 165
suite: queue
actions:
  - hold: {role: thread}
  - store: {job: A}
  - store: {job: B}
known_failures:
  - {subject: "reference:shared-event", rule: distinct-event-per-store}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.24", rule: store-after-write}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: ">=0.24", rule: distinct-event-per-store}
  - {subject: "ascend:simple", vllm: ">=0.24,<0.27", rule: distinct-event-per-store}
  - {subject: "ascend:simple", vllm: "==0.23.*", rule: store-after-write}
