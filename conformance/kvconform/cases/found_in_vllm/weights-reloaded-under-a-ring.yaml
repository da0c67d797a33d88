format: 1
title: New weights are copied into the ring's slots, and the next refill brings the old ones back
suite: ring
setup: {modules: 2}
actions:
  - reload
  - forward
known_failures:
  - {subject: "vllm:prefetch", rule: slot-ownership}
  - {subject: "ascend:prefetch", rule: slot-ownership}
