format: 1
suite: ring
setup: {modules: 3, prefetch_step: 2}
actions:
- forward: {}
