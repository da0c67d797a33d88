"""A simulated accelerator on CPU memory. docs/background/simulator.md says what it models."""
