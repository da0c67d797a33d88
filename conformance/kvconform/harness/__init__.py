"""Runs one case against a subject, with the rules listening."""
