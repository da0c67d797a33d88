format: 1
suite: queue
actions:
- store: {job: A}
- hold: {role: thread}
- store: {job: B}
- shutdown: {}
