format: 1
title: The engine is put to sleep under a running request, whose store is held back
suite: lifecycle
actions:
  - hold: {role: store}
  - submit: {request: A, tokens: 17, max_tokens: 9}
  - step
  - sleep
  - step: {times: 2}
  - release: {role: store}
  - step: {times: 4}
  - resume
