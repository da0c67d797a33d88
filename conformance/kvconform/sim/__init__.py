"""A simulated accelerator on CPU memory. docs/simulator.md lists what it models and what not."""
