format: 1
suite: lifecycle
actions:
  - io_error: {of: store, nth: 2}
  - submit: {request: A, tokens: 9}
  - step: {times: 3}
