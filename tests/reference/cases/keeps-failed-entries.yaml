format: 1
suite: lifecycle
actions:
  - submit: {request: A, tokens: 9}
  - step: {times: 4}
  - reset
  - fail_load: {lasts: true}
  - submit: {request: B, tokens: 9, prefix: A}
  - step: {times: 4}
