"""A suite is a driver, which applies actions, and moves, which invent them."""
