format: 1
suite: ring
setup: {modules: 2}
actions:
  - forward: {graph: true}
  - forward
  - forward: {graph: true}
