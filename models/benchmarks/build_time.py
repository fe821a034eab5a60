"""Time doccc's builds beside AOTInductor compiling the same model for the CPU.

doccc is timed as a whole command, start-up and reading the model included. AOTInductor is timed from a
program that is already loaded, and runs once. Each cold build has an empty cache of its own.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from doccc.cores import usable_cores
from models.harness import tables
from models.harness.cases import FRONT_ENDS
from models.harness.export import MODEL_NAMES, export
from models.harness.pool import Worker, WorkerError

SM_90A = ("--target", "cuda", "--arch", "sm_90a")

# A build that names the same cache as an earlier one finds it warm.
BUILDS = (
    ("doccc, sm_90a, cold", "cuda", SM_90A),
    ("doccc, sm_90a, warm", "cuda", SM_90A),
    ("doccc, CPU, cold", "cpu", ()),
    ("doccc, CPU, warm", "cpu", ()),
)


@dataclass(frozen=True)
class AotInductor:
    program: Path
    folder: Path

    def seconds(self) -> float:
        # Inductor keeps precompiled headers under the temporary folder, wherever its cache is.
        tempfile.tempdir = os.environ["TMPDIR"] = str(self.folder)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.folder / "inductor")
        import torch
        from torch._inductor import aoti_compile_and_package

        program = torch.export.load(self.program)
        package = str(self.folder / "package.pt2")
        start = time.perf_counter()
        with torch.no_grad():
            aoti_compile_and_package(program, package_path=package, inductor_configs={"freezing": True})
        return time.perf_counter() - start


def doccc_seconds(model: Path, options: tuple[str, ...], cache: Path) -> float:
    command = [sys.executable, "-c", "from doccc.cli import main; main()", "compile", str(model), *options]
    command += ["-o", str(cache.with_suffix(".so"))]
    start = time.perf_counter()
    subprocess.run(command, env={**os.environ, "DOCCC_CACHE_DIR": str(cache)}, stdout=sys.stderr, check=True)
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODEL_NAMES, default="segformer")
    parser.add_argument("--front-end", choices=FRONT_ENDS, default="onnx")
    parser.add_argument("--no-peers", action="store_true", help="time doccc alone")
    arguments = parser.parse_args()
    exported = export(arguments.model)
    failed, peer = False, None
    titles = [f"{arguments.model} on {usable_cores()} cores", "Seconds", "Of AOTInductor's"]
    print(tables.header(titles), flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not arguments.no_peers:
            try:
                with contextlib.closing(Worker(AotInductor, exported.path("torch"), folder)) as worker:
                    peer = worker.call("seconds", timeout=900)
                cells = [f"{peer:.1f}", "1.00x"]
            except WorkerError as error:
                print(error, file=sys.stderr)
                failed, cells = True, [f"FAILED: {error.summary}", ""]
            print(tables.row(["AOTInductor, CPU, cold", *cells]), flush=True)
        for title, cache, options in BUILDS:
            try:
                seconds = doccc_seconds(exported.path(arguments.front_end), options, folder / cache)
                cells = [f"{seconds:.1f}", f"{seconds / peer:.2f}x" if peer else ""]
            except subprocess.CalledProcessError as error:
                failed, cells = True, [f"FAILED: exit status {error.returncode}", ""]
            print(tables.row([title, *cells]), flush=True)
    return 1 if failed else 0
