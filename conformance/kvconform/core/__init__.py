"""What every other package builds on: errors, validation, set-ups and source lines."""
