format: 1
suite: lifecycle
actions:
  - soak
