"""Measured schedules: the search, the store that keeps its results, and the server that shares them."""
