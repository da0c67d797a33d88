format: 1
suite: queue
actions:
- store: {job: A, blocks: 2}
