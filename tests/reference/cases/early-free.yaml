format: 1
suite: queue
actions:
- store: {job: A}
- poll: {}
- store: {job: B}
