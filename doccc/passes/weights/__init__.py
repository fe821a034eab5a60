"""Weights in 4 and 8 bits: making them from floats, and storing them in no more bits than they need."""
