"""One model of a host tier, and the rules that are queries on it."""
