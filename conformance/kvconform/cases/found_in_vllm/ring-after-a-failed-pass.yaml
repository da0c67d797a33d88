format: 1
title: A module raises in the middle of a pass, and the ring goes on from where it was
suite: ring
setup: {modules: 3}
actions:
  - fail_forward: {nth: 2}
  - forward
known_failures:
  - {subject: "vllm:prefetch", rule: slot-ownership}
  - {subject: "ascend:prefetch", rule: slot-ownership}
