"""Loads a compiled library and calls it. Nothing here imports the compiler or a framework."""
