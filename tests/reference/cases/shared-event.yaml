format: 1
suite: queue
actions:
- hold: {role: thread}
- store: {job: A}
- store: {job: B}
