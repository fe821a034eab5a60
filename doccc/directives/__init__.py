"""Directives: what a user says about the schedule, in a TOML file or a dict. They know only nodes' names."""
