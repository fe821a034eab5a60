"""Tells a cache that a module fills in its attributes from state that it keeps there.

A trace records one call, so a library would repeat a module's first call for ever. That is right only if each
later call computes what the first did. So a module that changes an attribute is traced through two calls. The
second must compute the same expressions of its own inputs, and leave the attributes as the first left them.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from doccc.errors import InputError
from doccc.frontend.sizes import require
from doccc.frontend.torch.attributes import attributes_of, has_storage, is_same, storage_of
from doccc.frontend.torch.call import operator_of

# Each of these gives its operand's values, wherever it keeps the operand's shape and type.
_COPIES = {
    "alias",
    "clone",
    "contiguous",
    "detach",
    "expand",
    "reshape",
    "slice",
    "to",
    "_to_copy",
    "type_as",
    "view",
}
_MOST_NAMED = 3


def refusal(paths: list[str]) -> InputError:
    return InputError(
        f"the module keeps state from call to call in {', '.join(paths[:_MOST_NAMED])}, and a library would "
        "repeat its first call; keep that state in registered buffers of fixed shapes, or pass the state to "
        "forward and return the new state"
    )


@contextlib.contextmanager
def changes_of(module: Any) -> Iterator[list[str]]:
    """The paths of the attributes that a call changes. The tracer's own changes lie outside the call."""
    before: dict[str, Any] = {}
    storages: dict[str, Any] = {}
    versions: list[tuple[str, Any, int]] = []
    changed: list[str] = []

    def on_entry(*_: Any) -> None:
        before.update(attributes_of(module))
        storages.update({path: storage_of(x) for path, x in before.items() if has_storage(x)})
        versions[:] = [(name, x, x._version) for name, x in _buffers_of(module).items()]

    def on_exit(_: Any, __: Any, results: Any) -> Any:
        # The tracer does not see an assignment to a tensor's data, so no second trace could judge it.
        if moved := [path for path, storage in storages.items() if storage_of(before[path]) != storage]:
            raise refusal(moved)
        _require_apart(_buffers_of(module), {name for name, x, version in versions if x._version != version})
        differences = _differences(before, attributes_of(module))
        assigned = [
            name
            for name, x in module.named_buffers(remove_duplicate=False)
            if _is_renewed(x, before.get(f"self.{name}"))
        ]
        changed.extend(path for path in differences if path.removeprefix("self.") not in assigned)
        return _detached_from_buffers(module, assigned, results) if assigned else None

    with module.register_forward_pre_hook(on_entry, prepend=True), module.register_forward_hook(on_exit):
        yield changed


def _buffers_of(module: Any) -> dict[str, Any]:
    return {name: x for name, x in module.named_buffers(remove_duplicate=False) if has_storage(x)}


def _require_apart(buffers: dict[str, Any], written: set[str]) -> None:
    """Each state tensor has memory of its own, so a write to one would not show in the other."""
    for name, other in itertools.product(sorted(written & buffers.keys()), buffers):
        require(
            name == other or storage_of(buffers[name]) != storage_of(buffers[other]),
            f"the buffers {name} and {other} share memory, and {name} is written in place: "
            "keep it under one name, or give the other a clone()",
        )


def _is_renewed(buffer: Any, before: Any) -> bool:
    """Whether the call assigned a like tensor to a buffer. The tracer makes that a write in place."""
    if buffer is before or not torch.is_tensor(before):
        return False
    return (buffer.dtype, str(buffer.shape)) == (before.dtype, str(before.shape))


def _detached_from_buffers(module: Any, assigned: list[str], results: Any) -> Any:
    """Those writes come last, and would change any result or new value that is still a view of an old one."""
    for name in assigned:
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, module.get_buffer(name).clone())
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, results)


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [
        path for path in old | new if path not in old or path not in new or not is_same(old[path], new[path])
    ]


@dataclass
class Findings:
    """What a trace of two calls shows beside its graph. Attributes go by their paths."""

    changed: list[str]  # by the first call
    tensors: list[str] = field(default_factory=list)  # those of them that it leaves as tensors
    unsettled: list[str] = field(default_factory=list)  # the others that the second call changes
    returns_alike: bool = True  # in all but the values of tensors


class CalledTwice(torch.nn.Module):  # type: ignore[misc]
    """Gives, for each of two calls, the tensors that it leaves in attributes and those that it returns."""

    def __init__(self, module: Any, changed: list[str]) -> None:
        super().__init__()
        self.module = module
        self.findings = Findings(changed)

    def forward(self, first: Any, second: Any) -> list[Any]:
        found = self.findings
        early_results, early = self._call(*first)
        found.tensors = [path for path in found.changed if torch.is_tensor(early.get(path))]
        outputs = [*(early[path] for path in found.tensors), *filter(torch.is_tensor, early_results)]
        outputs = [x.clone() for x in outputs]  # The second call may write to them in place.

        late_results, late = self._call(*second)
        compared = {path for path in found.tensors if torch.is_tensor(late.get(path))}
        found.unsettled = [path for path in _differences(early, late) if path not in compared]
        found.returns_alike = _without_tensors(early_results) == _without_tensors(late_results)
        return outputs + [x for x in (*map(late.get, found.tensors), *late_results) if torch.is_tensor(x)]

    def _call(self, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
        return pytree.tree_leaves(self.module(*args, **kwargs)), attributes_of(self.module)


def _without_tensors(results: list[Any]) -> list[str]:
    return ["a tensor" if torch.is_tensor(result) else repr(result) for result in results]


def state_in(program: Any, found: Findings) -> list[str]:
    """The attributes that are state, given the program of `CalledTwice`."""
    if found.unsettled or not found.returns_alike:
        return found.unsettled or found.changed
    program = program.run_decompositions({})  # With no writes in place, a value is its expression.
    specs = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)
    outputs = [node for node, spec in specs if spec.kind == OutputKind.USER_OUTPUT]
    early, late = outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :]

    numbers, sees_first_call = _value_numbers(program)
    differs = [numbers[a] != numbers[b] for a, b in zip(early, late, strict=True)]
    if moving := list(itertools.compress(found.tensors, differs)):
        return moving
    late_results = late[len(found.tensors) :]
    return found.changed if any(differs) or sees_first_call.intersection(late_results) else []


def _value_numbers(program: Any) -> tuple[dict[Any, int], set[Any]]:
    """Numbers the nodes, alike where they are one expression if both calls get the same inputs.

    Also gives the nodes that depend on the first call's inputs.
    """
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
    inputs = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
    sees_first_call = set(inputs[: len(inputs) // 2])
    numbers: dict[Any, int] = {}
    expressions: dict[Any, int] = {}

    def expression(node: Any) -> Any:
        if node in inputs:
            return inputs.index(node) % (len(inputs) // 2)
        if node.op == "placeholder" and specs[node].kind == InputKind.CONSTANT_TENSOR:
            constant = program.constants[specs[node].target].cpu()  # Each call makes its own literals.
            return constant.dtype, constant.shape, constant.flatten().view(torch.uint8).numpy().tobytes()
        if node.op == "get_attr":
            return getattr(program.graph_module, node.target).code
        arguments = torch.fx.map_arg((node.args, node.kwargs), lambda operand: f"%{numbers[operand]}")
        return node.target, repr(arguments)

    for node in program.graph.nodes:
        if _is_copy(node):
            numbers[node] = numbers[node.args[0]]
        else:
            numbers[node] = expressions.setdefault(expression(node), len(expressions))
        if sees_first_call.intersection(_data_operands(node)):
            sees_first_call.add(node)
    return numbers, sees_first_call


def _data_operands(node: Any) -> list[Any]:
    """The operands whose values count. Of the `x` in `y.type_as(x)`, only the type does."""
    operator, operands = operator_of(node), list(node.all_input_nodes)
    if operator.endswith("_like") or operator.startswith("new_"):
        return operands[1:]
    return operands[:1] if operator.endswith("_as") or operator == "to" else operands


def _is_copy(node: Any) -> bool:
    if operator_of(node) not in _COPIES:
        return False
    result, operand = node.meta["val"], node.args[0].meta["val"]
    return (str(result.shape), result.dtype) == (str(operand.shape), operand.dtype)
