format: 1
title: A block is loaded into while a step in flight still writes it for its last owner
suite: lifecycle
setup: {groups: [{block_size: 8}], async_scheduling: true, sync_load: true, chunk_limit: 5}
actions:
  - submit: {request: A, tokens: 1}
  - step: {}
  - reset: {running: true}
  - submit: {request: B, tokens: 21}
  - step: {times: 5}
  - reset: {running: true}
