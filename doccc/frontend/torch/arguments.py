"""Finds a program's inputs by the paths that lead to them from its module's arguments."""

import ast
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from torch.export.graph_signature import InputKind

from doccc.errors import InputError

Path: TypeAlias = tuple[Any, ...]
"""The keys, indices and attributes that lead through containers to one of their leaves."""

_STEP = re.compile(r"""\[('[^']*'|"[^"]*"|[^\]]+)\]|\.(\w+)""")


def leaf_paths(spec: Any) -> Iterator[Path]:
    """The path to each leaf of one of PyTorch's trees of containers."""
    if spec.is_leaf():
        yield ()
        return
    keys = getattr(spec.context, "_fields", spec.context)
    is_named = isinstance(keys, list | tuple) and len(keys) == spec.num_children
    for number, child in enumerate(spec.children()):
        key = keys[number] if is_named and isinstance(keys[number], str) else number
        yield from ((key, *path) for path in leaf_paths(child))


def user_inputs(program: Any) -> list[Any]:
    """The fake tensor or the number that stands for each of the user's inputs."""
    return [node.meta.get("val") for node in _user_placeholders(program)]


def _user_placeholders(program: Any) -> list[Any]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def input_position(program: Any, written: str) -> int:
    """The position among the user's inputs of the one whose path is `written`, as in `['past'][0].keys`."""
    path = tuple(ast.literal_eval(key) if key else name for key, name in _STEP.findall(written))
    if path[0] == "flat_args":  # A strict export numbers its inputs.
        return int(path[1])
    paths = _argument_paths(program)
    through_args = ("_".join(map(str, path[:2])), *path[2:])  # The items of *args are args_0, args_1, ...
    through_kwargs = path[1:]
    for spelling in (path, through_args, through_kwargs):
        if spelling in paths:
            return paths.index(spelling)
    # A saved program loses the keys of a class that this process does not know, but keeps its inputs' names.
    names = [node.name for node in _user_placeholders(program)]
    if (name := re.sub(r"\W+", "_", written).strip("_").lower()) in names:
        return names.index(name)
    raise InputError(
        f"torch.export made an assumption about {written}, which is none of the program's inputs; "
        "pass that tensor as an argument of its own"
    )


def _argument_paths(program: Any) -> list[Path]:
    """The path of each input, which starts with the name of its argument."""
    spec = program.call_spec.in_spec
    names = program.module_call_graph[0].signature.forward_arg_names or range(spec.child(0).num_children)
    return [(key if is_keyword else names[key], *rest) for is_keyword, key, *rest in leaf_paths(spec)]
