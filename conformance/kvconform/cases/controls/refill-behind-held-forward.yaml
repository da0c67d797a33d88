format: 1
title: A slot is due for refilling while its last reader is held back
suite: ring
setup: {modules: 2}
actions:
  - hold: {role: compute}
  - forward: {}
known_failures:
  - {subject: "reference:early-refill", rule: slot-ownership}
