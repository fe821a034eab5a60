"""The whole check, from top to bottom."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from doccc.analysis.input_values import Values, valid_values
from doccc.backends import backend_for
from doccc.check.frameworks import run_reference
from doccc.check.locate import Finding, first_misread_node, first_wrong_region
from doccc.check.rounding import AddedError, QuantizingStages
from doccc.codegen.header import describe
from doccc.compiler import canonical_program, directives_for
from doccc.directives.reading import read_directives
from doccc.errors import InputError
from doccc.frontend import import_model, load_model
from doccc.ir.accuracy import EIGHT_BITS, error_of, rounds_to_codes, tolerance_of
from doccc.ir.buckets import TIMES
from doccc.ir.nests import Source
from doccc.ir.program import Program
from doccc.ir.types import Array
from doccc.options import ImportOptions
from doccc.passes.quantizer import Quantizer
from doccc.report.appendix import Appendix, read_appendix
from doccc.runtime.metadata import Metadata
from doccc.runtime.model import Model, load
from doccc.runtime.shapes import read_dims
from doccc.schedule.packed_tables import pack_tables

MakeInputs = Callable[[Callable[[Mapping[str, int]], Values]], Sequence[Array]]
"""It may ask which values are valid at the sizes that it chooses."""

_CODES_IN_A_BYTE = 256


@dataclass(frozen=True)
class Comparison:
    """Each output's error, by name. One over the tolerance has a `finding`, unless quantization explains it.

    `added` has the errors that doccc's own quantization adds to the layers, the largest first.
    `has_control` says that the search for a finding ended at a loop or a branch.
    """

    framework: str
    errors: dict[str, float]
    tolerance: float
    finding: Finding | None
    added: Sequence[AddedError]
    has_control: bool = False


def compare(metadata: Metadata, model: Any, make_inputs: MakeInputs) -> Comparison:
    if metadata.signature.uses_state or any(tensor.is_written for tensor in metadata.signature.inputs):
        raise InputError(
            "a library that has state, or writes to an input, cannot be checked: compile the model with "
            "those values as plain inputs and outputs, and check that"
        )
    if metadata.signature.is_random:
        raise InputError(
            "a library with random operators cannot be checked, since the model's framework draws other "
            "numbers: compile the model with those as inputs, and check that"
        )
    appendix = read_appendix(metadata)
    source = load_model(model, None, appendix.options.importing)
    if isinstance(source, Program):
        raise InputError(
            "a NumPy function's library cannot be checked here: call both, and compare the results"
        )
    imported = _imported(source, appendix.options.importing, metadata)
    inputs = make_inputs(partial(valid_values, imported))
    directives = read_directives({"region": metadata.report()["directives"]})
    options = replace(appendix.options, directives=directives)
    backend = backend_for(options)
    quantizer, stages = Quantizer(options.precision, schemes=appendix.schemes), QuantizingStages()
    matched = directives_for(imported, options, backend)
    program = canonical_program(imported, options, backend, matched, quantizer, stages)
    program = pack_tables(program, backend.architectures[0].packed_strip)
    tolerance, has_codes = tolerance_of(program), bool(rounds_to_codes(program) or stages.code_counts)
    if min(stages.code_counts, default=math.inf) <= _CODES_IN_A_BYTE:  # even if its products are of floats
        tolerance = max(tolerance, EIGHT_BITS)
    with load(metadata.path).functions[metadata.signature.function] as library:
        outputs = library.run({port.name: x for port, x in zip(library.inputs, inputs, strict=True)})
        reference = run_reference(source, inputs)
        errors = dict(zip(outputs, map(error_of, outputs.values(), reference.outputs), strict=True))
        sizes = read_dims(metadata.signature, [x.shape for x in inputs])
        dims = dict(zip(library.dims, sizes, strict=True))
        added = stages.added_errors(program, inputs, dims)
        if max(errors.values()) <= tolerance:
            return Comparison(reference.framework, errors, tolerance, None, added)

        hashes = [region["hash"] for region in library.report["regions"]]
        peek = partial(_peek, library, appendix, inputs)
        unstored = {region["id"] for region in library.report["regions"] if not _is_stored(region, dims)}
        finding = first_wrong_region(program, hashes, peek, inputs, dims, tolerance, has_codes, unstored)
    if finding is None:
        values = run_reference(source, inputs, with_values=True).values
        node = first_misread_node(imported, values, inputs, dims, tolerance, has_codes)
        finding = _in_program(node, program) if node or not (has_codes or added) else None
    return Comparison(reference.framework, errors, tolerance, finding, added, bool(program.control))


def _imported(source: Any, options: ImportOptions, metadata: Metadata) -> Program:
    program, own = import_model(source, None, options), metadata.signature
    theirs = describe(program.signature, own.name, own.target, own.machine, own.archs)
    for role, mine, other in (
        ("inputs", own.inputs, theirs.inputs),
        ("outputs", own.outputs, theirs.outputs),
    ):
        if [(t.shape, t.dtype) for t in mine] != [(t.shape, t.dtype) for t in other]:
            spelled = (", ".join(f"{t.dtype}{list(t.shape)}" for t in tensors) for tensors in (mine, other))
            raise InputError(f"the library is another model's: its {role} are {', and not '.join(spelled)}")
    return program


def _is_stored(region: Mapping[str, Any], dims: Mapping[str, int]) -> bool:
    def size_of(name: str) -> int:
        return dims[name] if name in dims else math.prod(dims[factor] for factor in name.split(TIMES))

    def runs(variant: Mapping[str, Any]) -> bool:
        return all(low <= size_of(name) <= high for name, (low, high) in variant["dims"].items())

    return all(variant.get("stored", True) or not runs(variant) for variant in region["variants"])


def _peek(
    library: Model, appendix: Appendix, inputs: Sequence[Array], region: int, number: int, like: Array
) -> Array:
    places = appendix.regions[region].places[number]
    (home, position), slots = places[0], [slot for _, slot in places]
    result = np.empty(like.shape if home == "arena" else 0, like.dtype)
    outputs = library._peek(inputs, region, slots, result)
    return result if home == "arena" else np.reshape(outputs[position], like.shape)


def _in_program(node: Source | None, program: Program) -> Finding:
    """What is left to say when every kernel does what its region says."""
    if node:
        region = next((n for n, region in enumerate(program.regions) if node in region.sources), None)
        return Finding(region, [node], "doccc gives this node another meaning than the framework does")
    if program.control:
        return Finding(
            None, [], "the regions before the first loop or branch are right, so it is a later one"
        )
    reason = "each region is right on its own inputs: their rounding adds up, or a pass is at fault"
    return Finding(None, [], reason)
