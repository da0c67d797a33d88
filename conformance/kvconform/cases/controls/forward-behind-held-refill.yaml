format: 1
title: A module's turn comes while its weights are held back
suite: ring
setup: {modules: 2}
actions:
  - hold: {role: load}
  - forward: {}
known_failures:
  - {subject: "reference:ring-without-wait", rule: slot-ownership}
