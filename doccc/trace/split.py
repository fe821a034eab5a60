"""Splits a trace into a folder: one trace for each iteration, the steady window and each phase."""

import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from doccc.errors import InputError
from doccc.trace.analysis import Analysis, analyse
from doccc.trace.writer import Spool, Writer

SUMMARY = "summary.json"
_SUMMARY_VERSION = 1
_STEADY = "steady.json"
_OUTPUT_NAME = re.compile(r"(iteration_\d+|steady|prefill|decode|summary)\.json")


def split(trace: Path, folder: Path, use_annotations: bool = True) -> dict[str, Any]:
    """Writes the traces and their summary, in place of any earlier split, and returns the summary."""
    try:
        earlier = _earlier_split(trace, folder)
        # Beside the result, since the system's temporary folder may be memory; and a failure leaves nothing.
        nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        with tempfile.TemporaryDirectory(prefix=".doccc-", dir=nearest) as staging:
            summary = _write(trace, Path(staging), use_annotations)
            folder.mkdir(parents=True, exist_ok=True)
            for path in earlier:
                path.unlink()
            for name in _files(summary):
                Path(staging, name).replace(folder / name)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    return summary


def _write(trace: Path, folder: Path, use_annotations: bool) -> dict[str, Any]:
    with tempfile.TemporaryFile(dir=folder) as file:
        spool = Spool(file)
        analysis = analyse(trace, use_annotations, keep=spool.add)
        summary = _summary(analysis)
        contents: dict[str, Sequence[int]] = {_STEADY: analysis.steady}
        contents |= {each["file"]: [number] for number, each in enumerate(summary["iterations"])}
        for phase, name in summary["phases"].items():
            contents[name] = [
                number for number, each in enumerate(analysis.iterations) if each.phase == phase
            ]
        writer = Writer(analysis.timeline, analysis.found.spans, spool)
        for name, iterations in contents.items():
            writer.write(folder / name, iterations)
    (folder / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n")
    return summary


def _summary(analysis: Analysis) -> dict[str, Any]:
    iterations, steady = analysis.iterations, analysis.steady
    digits = max(3, len(str(len(iterations) - 1)))
    kernels = int(analysis.timeline.is_kernel.sum())
    return {
        "version": _SUMMARY_VERSION,
        "method": analysis.found.method,
        "marker": analysis.found.marker,
        "unit": "kernels" if analysis.timeline.on_device else "operators",
        "kernels": kernels,
        "kernels_outside": kernels - sum(each.kernels for each in iterations),
        "steady": {"file": _STEADY, "first": steady[0], "last": steady[-1]},
        "phases": {each.phase: f"{each.phase}.json" for each in iterations if each.phase},
        "notes": analysis.notes,
        "iterations": [
            {"file": f"iteration_{number:0{digits}}.json", **asdict(each), "steady": number in steady}
            for number, each in enumerate(iterations)
        ],
    }


def _files(summary: dict[str, Any]) -> list[str]:
    """The files of a split. The summary comes last, so that it never lists a file that is not yet there."""
    iterations = [each["file"] for each in summary["iterations"]]
    return [*iterations, summary["steady"]["file"], *summary["phases"].values(), SUMMARY]


def _earlier_split(trace: Path, folder: Path) -> list[Path]:
    """The files of an earlier split in the folder. Nothing else there may be replaced."""
    if not folder.exists():
        return []
    present = sorted(path for path in folder.iterdir() if _OUTPUT_NAME.fullmatch(path.name))
    try:
        listed = set(_files(json.loads((folder / SUMMARY).read_bytes())))
    except (FileNotFoundError, AttributeError, KeyError, TypeError, ValueError):
        listed = set()
    for path in present:
        if path.resolve() == trace.resolve():
            raise InputError(f"splitting into {folder} would replace the trace itself; choose another folder")
        if path.name not in listed:
            raise InputError(f"{path} is not from an earlier split; move it, or choose another folder")
    return present
