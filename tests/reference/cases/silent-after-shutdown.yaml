format: 1
suite: queue
actions:
- shutdown: {}
- store: {job: A}
