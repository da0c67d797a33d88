format: 1
title: A second engine asks for a prompt while the first has opened its file, and not yet written it
suite: lifecycle
setup: {engines: 2}
actions:
  - hold: {role: file}
  - submit: {request: A, tokens: 33}
  - step: {times: 5}
  - submit: {request: B, tokens: 33, prefix: A, engine: 1}
  - step: {times: 3}
