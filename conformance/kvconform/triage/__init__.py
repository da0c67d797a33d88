"""Decides whether a violation is new, reduces its case and explains it."""
