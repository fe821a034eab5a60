"""The models that doccc is checked and timed on, and the programs that do so. See the Makefile."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any module of this package imports onnxruntime
