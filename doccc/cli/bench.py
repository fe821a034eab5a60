"""`doccc bench`."""

import json
import re
from pathlib import Path

from doccc.cli.parsing import FunctionOption, InputOption, JsonOption, LibraryArgument
from doccc.cli.printing import print_table
from doccc.cli.reporting import SizeOption, one_function, timed_inputs
from doccc.report.text import quantity

_SECONDS = 1.0
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


def bench(
    library: LibraryArgument,
    function: FunctionOption = None,
    inputs: InputOption = None,
    dim: SizeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time a library, with its inputs already on the device."""
    import numpy as np

    from doccc.runtime.timing import time_library

    metadata = one_function(library, function)
    signature = metadata.signature
    timing = time_library(metadata, timed_inputs(signature, inputs, dim), _SECONDS)

    latency = {name: float(np.percentile(timing.latencies, at)) for name, at in _PERCENTILES.items()}
    memory = {
        "library": library.stat().st_size,
        "workspace": metadata.report()["workspace_bytes"],
        "peak_resident": _peak_resident_bytes(),
    }
    if as_json:
        result: dict[str, object] = {
            "version": 1,
            "target": signature.target,
            "dims": timing.dims,
            "calls": len(timing.latencies),
        }
        result |= {f"{name}_ms": seconds * 1e3 for name, seconds in latency.items()}
        result |= {"calls_per_second": timing.calls_per_second}
        print(json.dumps(result | {f"{name}_bytes": size for name, size in memory.items()}, indent=2))
        return
    sizes = "".join(f", {name}={size}" for name, size in timing.dims.items())
    print_table(
        [
            ("calls", f"{len(timing.latencies)} on {signature.target}{sizes}"),
            *((name, quantity(seconds, "s")) for name, seconds in latency.items()),
            ("throughput", f"{timing.calls_per_second:.1f} calls/s"),
            *((name.replace("_", " "), quantity(size, "B")) for name, size in memory.items()),
        ]
    )


def _peak_resident_bytes() -> int:
    # getrusage would count the process that started this one. Some sandboxes' kernels keep no peak.
    status = Path("/proc/self/status").read_text()
    return 1024 * max(int(size) for size in re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status))
