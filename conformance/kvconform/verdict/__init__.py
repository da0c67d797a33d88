"""Turns what the child sends into findings, and applies the baseline and `--against` to them."""
