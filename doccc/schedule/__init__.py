"""Schedules as plain data, and the loop transformations that both back ends build their recipes from."""
