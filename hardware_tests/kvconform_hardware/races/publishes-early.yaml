format: 1
title: A host slot is loaded from before its store has landed
suite: lifecycle
setup: {sync_load: true}
actions:
  - submit: {request: A, tokens: 4, max_tokens: 2}
  - step: {}
  - reset: {running: true}
