format: 1
suite: ring
actions:
- forward: {}
