format: 1
title: A pass reads the blocks of a synchronous load that it has not waited for
suite: lifecycle
setup: {sync_load: true}
actions:
  - submit: {request: A, tokens: 4}
  - step: {times: 2}
  - reset: {}
  - submit: {request: B, tokens: 5, prefix: A}
