format: 1
suite: ring
setup: {modules: 2}
actions:
- forward: {}
