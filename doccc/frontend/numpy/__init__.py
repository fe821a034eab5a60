"""The front end for Python functions that use NumPy.

It interprets a function's syntax tree. Whatever is known at build time is an ordinary Python object, and is
computed at once. Whatever is not becomes statements of the imperative IR.
"""
