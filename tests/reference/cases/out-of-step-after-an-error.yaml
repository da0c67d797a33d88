format: 1
suite: ring
setup: {modules: 3}
actions:
  - fail_forward: {nth: 2}
  - forward
