"""Runs one of this package's programs: `python -m models checks.networks --target cuda`.

The program is imported under its own name, and not as `__main__`, so that the processes that it starts can
unpickle its classes.
"""

import importlib
import sys

if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
    sys.exit("usage: python -m models PROGRAM [ARGUMENT...]. models/Makefile names the programs.")
del sys.argv[0]
sys.exit(importlib.import_module(f"models.{sys.argv[0]}").main())
