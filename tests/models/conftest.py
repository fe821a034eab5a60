"""The scripts in models/ import their neighbours by bare name, as scripts do."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "models"))
