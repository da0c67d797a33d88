"""A whole run: the regression cases, then the search within its budget."""
