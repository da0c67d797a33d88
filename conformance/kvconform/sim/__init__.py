"""A simulated accelerator on CPU memory. docs/background/simulator.md lists what it models and what not."""
