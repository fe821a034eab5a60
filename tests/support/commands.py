"""Runs doccc's commands in this process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import pytest

from doccc.cli import main


def cli(*words, on_terminal=False):
    out, err = io.StringIO(), io.StringIO()
    err.isatty = lambda: on_terminal
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as caught:
        main([str(word) for word in words])
    return SimpleNamespace(status=caught.value.code or 0, out=out.getvalue(), err=err.getvalue())
