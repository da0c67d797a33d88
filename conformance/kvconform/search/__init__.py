"""Looks for failing cases, and shrinks them."""
