"""What a user may choose about one build."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

from doccc.directives.entries import Entry

TargetName = Literal["cpu", "cuda"]
Precision = Literal["fp32", "tf32", "fp16", "bf16", "int8", "fp8"]
QUANTIZED_PRECISIONS = ("int8", "fp8")
WeightType = Literal["int8", "int4"]

# Told the name of a stage, how many of its steps are done, and how many there are.
Progress = Callable[[str, int, int], None]


class SizeRange(NamedTuple):
    """Every `step`-th size from `low` to `high`, inclusive. A fixed dimension is a range of one size."""

    low: int
    high: int
    step: int = 1


def best_match(name: str, patterns: Iterable[str]) -> str | None:
    """The name itself if it is among the patterns, or else the longest glob that matches it."""
    matching = (pattern for pattern in patterns if pattern == name or fnmatchcase(name, pattern))
    return max(matching, key=lambda pattern: (pattern == name, len(pattern)), default=None)


@dataclass(frozen=True)
class ImportOptions:
    """What a front end needs besides the model. The keys of `dims` and `bounds` may be globs."""

    dims: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # each is the fields of a SizeRange
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    bounds: Mapping[str, int] = field(default_factory=dict)  # of the sizes that the data decide, by node
    input_names: tuple[str, ...] | None = None
    output_names: tuple[str, ...] | None = None
    state: Mapping[str, str] = field(default_factory=dict)  # the input that each ONNX output feeds
    dynamic_shapes: Any = None  # as for torch.export
    context: int | None = None  # the most tokens that a language model's cache holds
    # `dynamic_shapes`, `input_names` and `output_names`, for each of several functions.
    by_function: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # For one of several functions: the names of their state, and where to note the keys of `dims`, `shapes`
    # and `bounds` that it has a use for, since the rest may be meant for the others.
    shared_state: frozenset[str] = frozenset()
    used_keys: set[tuple[str, str]] | None = field(default=None, compare=False)

    def range_of(self, dimension: str) -> SizeRange | None:
        """It ends at the last size that its step reaches."""
        pattern = best_match(dimension, self.dims)
        if pattern is None:
            return None
        low, high, step = SizeRange(*self.dims[pattern])
        return SizeRange(low, high - (high - low) % step, step)


@dataclass(frozen=True)
class Sample:
    """Inputs to calibrate on. `origin` is what an error calls them. With no `names`, they are in order."""

    origin: str
    names: tuple[str, ...] | None
    arrays: tuple[Any, ...]


@dataclass(frozen=True)
class Scheme:
    """How an activation is quantized. It is divided by its channel's step, and the weights multiplied.

    With `static` scaling that quotient is rounded, and has the `zero` point added. With `rows`, each row
    first gets a scale of its own at run time. With `none`, the layers stay in floating point.

    `error` is what calibration expects in the layers' results, relative to their size. A library records its
    schemes, so the arrays are the bytes of float32 values, and are empty if there were no samples.
    """

    scaling: Literal["static", "rows", "none"]
    zero: int = 0
    error: float | None = None
    step_bytes: bytes = b""
    mean_bytes: bytes = b""


@dataclass(frozen=True)
class Options:
    """Checked options. `precision` None keeps the model's types; no `archs` means this machine."""

    target: TargetName = "cpu"
    precision: Precision | None = None
    archs: tuple[str, ...] = ()
    importing: ImportOptions = field(default_factory=ImportOptions)
    name: str | None = None
    dump: Path | None = None
    cache: bool = True
    jobs: int | None = None
    directives: tuple[Entry, ...] = ()
    emit_source: Path | None = None
    tune: float | None = None  # seconds
    tuner: str | None = None
    cluster: str | None = None
    store: Path | None = None  # of tuned schedules, if not the one beside the cache
    samples: tuple[Sample, ...] = field(default=(), repr=False)
    weights: WeightType | None = None
