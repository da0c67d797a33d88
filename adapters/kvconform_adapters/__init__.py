"""Subjects: the glue between the suite and the code under test."""
