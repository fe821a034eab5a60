"""What directives do: a register limit on a depthwise convolution, and stream loops over a large batch.

Every library's result is checked against eager PyTorch. The CPU has no register limit and no copies to hide.
"""

import argparse
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

import doccc
from models.harness.accuracy import allow_tf32, relative_error
from models.harness.tables import header, row
from models.harness.turns import seconds_of
from models.zoo import networks

LIMITS = (96, 64, 40, 24)
CHUNKS = (4, 8)
BATCHES = {"cuda": 256, "cpu": 16}


class Depthwise(nn.Module):  # type: ignore[misc]
    """The 3x3 convolution and GELU inside a transformer's feed-forward layer, channels last."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.gelu(self.convolution(x.permute(0, 3, 1, 2))).permute(0, 2, 3, 1)


@dataclass(frozen=True)
class Build:
    """`directive` applies to every region."""

    title: str
    model: str
    target: str
    directive: dict[str, Any] = field(default_factory=dict)

    @property
    def precision(self) -> Any:
        return "fp16" if (self.model, self.target) == ("resnet18", "cuda") else "fp32"

    def example(self) -> tuple[nn.Module, Tensor]:
        torch.manual_seed(0)
        if self.model == "depthwise":
            return Depthwise(128).eval(), torch.randn(8, 128, 128, 128)
        return networks.ResNet18().eval(), torch.randn(BATCHES[self.target], 3, 224, 224)

    def compile(self, path: Path) -> Path:
        module, x = self.example()
        schedule = {"region": [{"match": "*", **self.directive}]}
        target: Any = self.target
        doccc.compile(module, (x,), target=target, precision=self.precision, schedule=schedule, output=path)
        return path


def limited_builds() -> list[Build]:
    builds = [Build("none", "depthwise", "cuda")]
    builds += [Build(str(n), "depthwise", "cuda", {"max_registers": {"cuda": n}}) for n in LIMITS]
    held = {"max_registers": {"cuda": 40}, "parameters": {"jam": 8, "vector": 4}}
    return [*builds, Build("40, with the tile held", "depthwise", "cuda", held)]


def streamed_builds(target: str) -> list[Build]:
    chunked = (Build(str(n), "resnet18", target, {"stream": {"axis": 0, "chunks": n}}) for n in CHUNKS)
    return [Build("1", "resnet18", target), *chunked]


def checked(builds: Sequence[Build], libraries: Sequence[doccc.Model], with_host_arrays: bool) -> Tensor:
    """The input, on the target's device, once every library has given eager's answer for it."""
    module, x = builds[0].example()
    module, x = module.to(builds[0].target), x.to(builds[0].target)
    with torch.no_grad():
        reference = module(x).cpu()
    for build, library in zip(builds, libraries, strict=True):
        for given in (x, x.cpu().numpy()) if with_host_arrays else (x,):
            error = relative_error(torch.as_tensor(library(given)).cpu().numpy(), reference.numpy())
            if not error < (1e-2 if build.precision == "fp16" else 1e-4):
                raise SystemExit(f"{build.model}, {build.title}: the error is {error:.1e}")
    return x


def show_limits(builds: Sequence[Build], libraries: Sequence[doccc.Model]) -> None:
    x = checked(builds, libraries, with_host_arrays=False)
    calls = [partial(library, x, out=(torch.empty_like(x),)) for library in libraries]
    times = seconds_of(calls, 50, "cuda")
    print(f"\nDepthwise 3x3 and GELU, float32 {'x'.join(map(str, x.shape))}\n")
    print(header(("limit", "vector", "jam", "ptxas", "time", "ratio")))
    for build, library, seconds in zip(builds, libraries, times, strict=True):
        (region,) = library.report["regions"]
        (variant,) = region["variants"]
        if variant["registers"] > (variant["max_registers"] or 255):
            raise SystemExit(f"the limit {build.title} gave {variant['registers']} registers")
        usage = next(
            remark["message"] for remark in library.report["remarks"] if remark["pass"] == "resources"
        )
        tile = (variant["parameters"][name] for name in ("vector", "jam"))
        print(row((build.title, *tile, usage, f"{seconds * 1e6:.1f} us", f"{seconds / times[0]:.2f}")))


def show_streams(builds: Sequence[Build], libraries: Sequence[doccc.Model]) -> None:
    target = builds[0].target
    x = checked(builds, libraries, with_host_arrays=target == "cuda")
    inputs = {"time": x}
    if target == "cuda":
        inputs = {
            "on the GPU": x,
            "host array": x.cpu().numpy(),
            "pinned array": x.cpu().pin_memory().numpy(),
        }
    times = [seconds_of([partial(each, given) for each in libraries], 2, target) for given in inputs.values()]
    sizes = [library.report["workspace_bytes"] for library in libraries]
    print(f"\nResNet-18, {builds[0].precision}, batch {len(x)}\n")
    print(header(("chunks", "workspace", *inputs)))
    for n, build in enumerate(builds):
        cells = (f"{own[n] * 1e3:.2f} ms ({own[n] / own[0]:.2f})" for own in times)
        print(row((build.title, f"{sizes[n] / 1e6:.0f} MB ({sizes[n] / sizes[0]:.2f})", *cells)))
    if not sizes[-1] < sizes[0] / 2:
        raise SystemExit("the stream loop did not halve the workspace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=list(BATCHES), default="cuda")
    target = parser.parse_args().target
    if target == "cuda" and not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU: give --target cpu")
    allow_tf32("fp32")
    streamed, limited = streamed_builds(target), limited_builds() if target == "cuda" else []
    builds = [*streamed, *limited]
    with TemporaryDirectory() as folder:
        paths = [Path(folder, f"build{n}.so") for n in range(len(builds))]
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            libraries = [doccc.load(path) for path in pool.map(Build.compile, builds, paths)]
        if limited:
            print(torch.cuda.get_device_name())
            show_limits(limited, libraries[len(streamed) :])
        show_streams(streamed, libraries[: len(streamed)])
