# The Python that a Makefile's recipes run. List $(ENVIRONMENT) as a prerequisite, and call $(PYTHON).
#
# By default it is .venv's, which is made and filled on first use. With PYTHON=... given, that Python
# is used as it is, and nothing is installed.

ROOT := $(abspath $(dir $(lastword $(MAKEFILE_LIST))))
export PYTHONPATH := $(ROOT)$(if $(PYTHONPATH),:$(PYTHONPATH))

ifeq ($(origin PYTHON),undefined)
# Relative, because make cannot name a target whose path has a space.
VENV := $(dir $(lastword $(MAKEFILE_LIST))).venv
PYTHON := $(VENV)/bin/python
ENVIRONMENT := $(VENV)/installed

GOAL_BEFORE_VENV := $(.DEFAULT_GOAL)
$(ENVIRONMENT): $(dir $(VENV))pyproject.toml
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --editable "$(ROOT)[dev]"
	touch $@
.DEFAULT_GOAL := $(GOAL_BEFORE_VENV)
else
ENVIRONMENT :=
endif
