format: 1
suite: ring
setup: {modules: 3}
actions:
  - reload
  - forward
