"""Each suite's set-ups and actions, drawn from a random source."""
