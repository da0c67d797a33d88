"""The case file format, and the regression cases that ship with kvconform."""
