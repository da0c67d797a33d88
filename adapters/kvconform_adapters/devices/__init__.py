"""Real accelerators. docs/hardware.md says how an order is forced on them."""
