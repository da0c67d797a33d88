format: 1
title: A second engine asks for a prompt whose copy to the host has not run
suite: lifecycle
setup: {engines: 2}
actions:
  - hold: {role: store}
  - submit: {request: A, tokens: 33}
  - step: {times: 5}
  - submit: {request: B, tokens: 33, prefix: A, engine: 1}
  - step: {times: 3}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: "<0.22", rule: no-leak-at-rest}
