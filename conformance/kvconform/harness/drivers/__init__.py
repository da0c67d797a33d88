"""A driver applies a suite's actions to an engine, a copy queue or a prefetch ring."""
