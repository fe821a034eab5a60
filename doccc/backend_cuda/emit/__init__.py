"""Prints scheduled IR as CUDA C++."""
