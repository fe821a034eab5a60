"""Gets an ExportedProgram from a module, a .pt2 file or a user's function."""

import contextlib
import copy
import importlib.util
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.meta_utils import disable_inference_mode_for_fake_prop
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from doccc.errors import InputError
from doccc.frontend.sizes import require
from doccc.frontend.torch import attributes, inference, state
from doccc.frontend.torch.assignments import PositionsAsIndices
from doccc.frontend.torch.decompositions import DECOMPOSITIONS
from doccc.frontend.torch.opening import opened
from doccc.options import ImportOptions

_WRITTEN_ATTRIBUTE = re.compile(r"Constant (\S+) is mutated in the forward method")
_VIOLATION = re.compile(r"\AConstraints violated .*\n +- (.*?)(?: If you're using|$)", re.MULTILINE)

_DEFINING_MODULES = {
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "torchao": "torchao.quantization",
}


class NarrowerRangeError(InputError):
    """The module's code does not take every size in the range of a dimension."""


def exported(model: Any, examples: Any, options: ImportOptions, defers_guards: bool = False) -> Any:
    """`examples` is a tensor, a tuple of arguments, or a dict of keyword arguments.

    With `defers_guards`, what the module needs of a named Dim is a condition of each call, and no error.
    """
    if isinstance(model, torch.export.ExportedProgram):
        _require_distinct_examples(model)
        return model
    require(examples is not None, "a torch.nn.Module needs example inputs")
    if isinstance(examples, Mapping):
        args, kwargs = (), dict(examples)
    else:
        args, kwargs = tuple(examples) if isinstance(examples, tuple | list) else (examples,), {}
    with _tracing(model, "torch.export could not trace the module"), state.changes_of(model) as changed:
        traced, dynamic_shapes = opened(model, _distinct((args, kwargs)), options)
        program = torch.export.export(
            model,
            *traced,
            dynamic_shapes=dynamic_shapes,
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=defers_guards,
        )
    if changed:
        _require_no_state(model, (args, kwargs), changed)
    return program


@contextlib.contextmanager
def _tracing(module: Any, complaint: str) -> Iterator[None]:
    with (
        blaming(complaint),
        torch.no_grad(),
        disable_inference_mode_for_fake_prop(),  # or a buffer made in that mode would not count its writes
        inference.corrected(),
        attributes.restored(module),
        PositionsAsIndices(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings(
            "ignore", "The tensor attributes? .* assigned during export"
        )  # Those are judged here.
        yield


def _distinct(examples: Any) -> Any:
    """The tracer knows a tensor by its identity, and would take one that is given twice for one input."""
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, examples)


def _require_distinct_examples(program: Any) -> None:
    tensors = list(filter(torch.is_tensor, pytree.tree_leaves(program.example_inputs)))
    require(
        len(set(map(id, tensors))) == len(tensors),
        "the program was exported with one tensor as several examples, so it reads one input in place of "
        "the others; export it with distinct tensors, or compile the module itself",
    )


def _require_no_state(module: Any, examples: Any, changed: list[str]) -> None:
    twice = state.CalledTwice(module, changed)
    with _tracing(module, f"the module changes {changed[0]}, and a second call of it could not be traced"):
        program = torch.export.export(twice, (_distinct(examples), _distinct(examples)), strict=False)
        kept = state.state_in(program, twice.findings)
    if kept:
        raise state.refusal(kept)


def load(path: Path) -> Any:
    complaint = f"{path} is not a torch.export archive, or is cut off"
    require(zipfile.is_zipfile(path), complaint)
    with blaming(f"cannot load {path}"), zipfile.ZipFile(path) as archive:
        # What is left of a cut-off archive can end in one of the archives that it holds.
        require(any(entry.header_offset == 0 for entry in archive.infolist()), complaint)
        programs = [
            name for name in archive.namelist() if "/models/" in f"/{name}" and name.endswith(".json")
        ]
        for name in programs:
            _define_operators(archive.read(name))
        changed = {name: text for name in programs if (text := _without_unknown_classes(archive.read(name)))}
        if not changed:
            return torch.export.load(path)
        patched = io.BytesIO()
        with zipfile.ZipFile(patched, "w") as rewritten:
            for name in archive.namelist():
                rewritten.writestr(name, changed.get(name) or archive.read(name))
        patched.seek(0)
        return torch.export.load(patched)


def _define_operators(program: bytes) -> None:
    """PyTorch knows the operators of quantized models only once their module has been imported."""
    for namespace, module in _DEFINING_MODULES.items():
        if f'"torch.ops.{namespace}.'.encode() in program:
            importlib.import_module(module)


def _without_unknown_classes(text: bytes) -> str | None:
    """The serialized program with tuples for the containers that PyTorch does not know, if it has any."""
    program, changed = json.loads(text), False

    def plain(spec: dict[str, Any]) -> dict[str, Any]:
        nonlocal changed
        if spec["type"] is not None and spec["type"] not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            spec, changed = {**spec, "type": "builtins.tuple", "context": "null"}, True
        return {**spec, "children_spec": [plain(child) for child in spec["children_spec"]]}

    for entry in program["graph_module"]["module_call_graph"]:
        for key in ("in_spec", "out_spec") if entry.get("signature") else ():
            protocol, spec = json.loads(entry["signature"][key])
            entry["signature"][key] = json.dumps([protocol, plain(spec)])
    return json.dumps(program) if changed else None


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """The user's code, and PyTorch on the user's model, may raise anything."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        if violated := _VIOLATION.search(str(error)):
            raise NarrowerRangeError(f"{what}: {type(error).__name__}: {violated[1]}") from error
        if isinstance(error, GuardOnDataDependentSymNode):
            summary += (
                ". The module needs a tensor's value as a Python number: branch with torch.cond or "
                "torch.where, and index with a tensor of positions, such as start + torch.arange(n)"
            )
        if written := _WRITTEN_ATTRIBUTE.match(summary):
            raise state.refusal([f"self.{written[1]}"]) from error
        raise InputError(f"{what}: {type(error).__name__}: {summary}") from error


def decomposed(program: Any, is_kept: Callable[[Any], bool]) -> Any:
    """The program free of mutation, with the operators that are not kept broken into simpler ones."""
    rules = torch.export.default_decompositions().materialize()
    rules = {op: rule for op, rule in rules.items() if not is_kept(op)} | DECOMPOSITIONS
    complaint = "PyTorch could not decompose the program"
    if mistaken := next(filter(inference.is_mistaken, program.graph.nodes), None):
        complaint = (
            f"the program relies on a wrong type or shape that torch.export gave node {mistaken.name!r}; "
            "compile the module itself, or export it with PyTorch 2.13 or later"
        )
    with blaming(complaint), inference.corrected(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch's, about its own code
        return _without_dropout(program).run_decompositions(rules)


def _without_dropout(program: Any) -> Any:
    """In eval mode dropout returns its operand, but decomposing would hide from it a write to the result."""
    module = torch.fx.GraphModule(program.graph_module, copy.deepcopy(program.graph))
    for node, original in zip(module.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # Copying renames a node that is called like one of Python's built-ins.
    module.meta.update(program.graph_module.meta)
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.dropout.default):
        if not (node.args[1] and node.args[2]):
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
    module.recompile()
    return program._update(module, program.graph_signature)
