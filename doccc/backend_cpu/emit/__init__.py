"""Prints scheduled IR as C++ with explicit vectors."""
