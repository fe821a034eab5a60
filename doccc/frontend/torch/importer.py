"""Walks the graph of an ExportedProgram."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from doccc.errors import InputError
from doccc.frontend import diagnostics, limits, ports
from doccc.frontend.graph import Graph, Tensor
from doccc.frontend.ops.fourier import Complex
from doccc.frontend.sizes import Shape, require, same_shape, text
from doccc.frontend.torch import custom, exporting, inference, operators
from doccc.frontend.torch.arguments import leaf_paths
from doccc.frontend.torch.call import TRANSLATIONS, Call, array_of, element_type
from doccc.frontend.torch.complex_numbers import COMPLEX_TRANSLATIONS, constant, is_complex
from doccc.frontend.torch.control import HIGHER_ORDER, as_tensor
from doccc.frontend.torch.guards import require_guards
from doccc.frontend.torch.shapes import Symbols
from doccc.frontend.torch.strides import check_strides
from doccc.frontend.unification import with_unified_sizes
from doccc.ir.program import Program
from doccc.ir.signature import Role
from doccc.ir.types import DType
from doccc.options import ImportOptions

# They place the result or choose its type, which is read off the result itself.
_IGNORED_ARGUMENTS = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory", "implicit"}
_ASSUMPTIONS = ("_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range")
_SCOPES = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}  # the position of the body
_NO_COMPLEX_PORTS = "is complex; pass it in the form that torch.view_as_real gives"


class Boundary:
    """Makes a program's arguments and results the library's own. A subclass may keep some as state."""

    def input(self, graph: Graph, name: str, shape: Shape, dtype: DType, role: Role) -> Tensor:
        return graph.input(name, shape, dtype, role)

    def outputs(self, graph: Graph, results: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return results


def import_exported(program: Any, options: ImportOptions, boundary: Boundary | None = None) -> Program:
    boundary = boundary or Boundary()
    exported, program = program, _translatable(program)
    signature, weights = program.graph_signature, {**program.state_dict, **program.constants}
    specs = dict(zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    given = [n for n, s in specs.items() if s.kind == InputKind.USER_INPUT and torch.is_tensor(n.meta["val"])]
    names = dict(
        zip(given, ports.renamed([n.name for n in given], options.input_names, "input"), strict=True)
    )
    symbols = Symbols(
        {name: node.meta["val"] for node, name in names.items()}, program.range_constraints, options
    )

    require(not options.state, "state= is for ONNX models. A module's state is the buffers that it writes")
    successors = _successors(program, specs)

    def argument(graph: Graph, node: Any) -> Any:
        example = node.meta["val"]
        if node in names:
            require(not example.is_complex(), f"input {names[node]!r} {_NO_COMPLEX_PORTS}")
            role = Role.WRITTEN if node in successors else Role.READ
            return boundary.input(
                graph, names[node], symbols.shape(example.shape), element_type(example.dtype), role
            )
        is_shared = specs[node].kind == InputKind.BUFFER and specs[node].target in options.shared_state
        if node in successors or (is_shared and node.users):
            name, dtype = specs[node].target, element_type(example.dtype.to_real())
            require(
                not example.is_complex(),
                f"the state {name!r} is complex; keep it as torch.view_as_real gives it",
            )
            first = np.array(array_of(weights[name]), order="C")
            is_zero = not first.tobytes().strip(b"\0")
            return graph.input(name, first.shape, dtype, Role.STATE, initial=None if is_zero else first)
        if specs[node].kind == InputKind.USER_INPUT:
            return graph.unified(symbols.size(example)) if isinstance(example, torch.SymInt) else example
        return constant(graph, weights[specs[node].target]) if node.users else None

    def build(graph: Graph) -> Program:
        arguments = {node: argument(graph, node) for node in specs}
        symbols.require_ranges(graph)
        require_guards(graph, exported, program, symbols)
        results = _Importer(graph).run(program.graph_module, list(arguments.values()))
        require(not any(isinstance(result, Complex) for result in results), f"an output {_NO_COMPLEX_PORTS}")
        for node, position in successors.items():
            graph.write(arguments[node], as_tensor(graph, results[position]).to(arguments[node].dtype))
        returned = (r for position, r in enumerate(results) if position not in successors.values())
        named = zip(_output_names(program), returned, strict=True)
        outputs = boundary.outputs(graph, {n: as_tensor(graph, r) for n, r in named if r is not None})
        return graph.finish(
            zip(ports.renamed(list(outputs), options.output_names, "output"), outputs.values(), strict=True)
        )

    return with_unified_sizes(build, symbols.sizes, options)


def _translatable(program: Any) -> Any:
    """The program, in pure operators that all have translations."""
    limits.check_nodes(sum(1 for _ in _calls(program.graph_module)))
    check_strides(program.graph, _written(program.graph))
    # Decomposing traces the whole model again, which takes far longer than the import.
    if any(
        not _is_translated(node) or _mutates_shared(node) or inference.is_mistaken(node)
        for node in _calls(program.graph_module)
    ):
        program = exporting.decomposed(
            program, lambda op: _name(op) in TRANSLATIONS or bool(custom.function_for(op))
        )
    missing: dict[str, list[str]] = defaultdict(list)
    for node in _calls(program.graph_module):
        if not _is_translated(node):
            missing[_name(node.target) + " of complex numbers" * is_complex(node)].append(node.name)
    if missing:
        raise diagnostics.unsupported(missing, operators.REFUSED)
    return program


def _successors(program: Any, specs: Mapping[Any, Any]) -> dict[Any, int]:
    """For each placeholder that the program writes to, the position of the output that is its new value."""
    inputs = {node.name: node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT}
    tensors = {spec.target: node for node, spec in specs.items() if spec.kind != InputKind.USER_INPUT}
    successors = {}
    for position, spec in enumerate(program.graph_signature.output_specs):
        if spec.kind != OutputKind.USER_OUTPUT:
            node = (inputs if spec.kind == OutputKind.USER_INPUT_MUTATION else tensors).get(spec.target)
            is_training = node is None or spec.target.endswith("num_batches_tracked")
            require(
                not is_training, f"the model writes to {spec.target!r}, as in training; call eval() first"
            )
            successors[node] = position
    return successors


def _output_names(program: Any) -> list[str]:
    """Each output's path through the containers that hold it: `output`, `output_1`, `logits`, `states_0`."""
    found = list(leaf_paths(program.call_spec.out_spec))
    names = ["_".join(map(str, p if p and isinstance(p[0], str) else ("output", *p))) for p in found]
    return names if len(set(names)) == len(names) else [f"output_{n}" for n in range(len(names))]


def _name(target: Any) -> str:
    """`add.Tensor` or `relu`. An in-place operator goes by the name of its pure twin."""
    if not isinstance(target, torch._ops.OpOverload):
        return str(target.__name__)
    name, _, overload = target.name().removeprefix("aten::").partition(".")
    name = name if name.endswith("__") else name.removesuffix("_")
    return f"{name}.{overload}" if overload else name


def _is_size(node: Any) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


def _calls(module: Any, depth: int = 0) -> Iterator[Any]:
    limits.check_nesting(depth)
    for node in module.graph.nodes:
        if node.op == "get_attr" and isinstance(body := getattr(module, node.target), torch.fx.GraphModule):
            yield from _calls(body, depth + 1)
        elif node.op == "call_function" and not _is_assumption(node):
            yield node


def _is_assumption(node: Any) -> bool:
    """Whether the node asserts something of the inputs' types and sizes, and nothing of any data."""
    name = _name(node.target)
    if name == "_assert_scalar" and isinstance(condition := node.args[0], torch.fx.Node):
        return not free_unbacked_symbols(condition.meta["val"])
    return name.startswith(_ASSUMPTIONS)


def _checks_data(node: Any) -> bool:
    """Whether the node must run for a check that it makes, or that is made in a body which it runs."""
    if node.op != "call_function":
        return False
    if _name(node.target) in operators.CHECKING:
        return not _is_assumption(node)
    attributes = (operand.target for operand in node.all_input_nodes if operand.op == "get_attr")
    bodies = (getattr(node.graph.owning_module, attribute) for attribute in attributes)
    return any(
        _checks_data(inner)
        for body in bodies
        if isinstance(body, torch.fx.GraphModule)
        for inner in body.graph.nodes
    )


def _is_translated(node: Any) -> bool:
    name = _name(node.target)
    if name == "wrap_with_autocast":
        return not node.args[2]
    if (
        name in _SCOPES
        or node.target is operator.getitem
        or _is_size(node)
        or custom.function_for(node.target)
    ):
        return True
    return name in COMPLEX_TRANSLATIONS if is_complex(node) else name in TRANSLATIONS or name in HIGHER_ORDER


def _is_mutation(node: Any) -> bool:
    is_mutable = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    return is_mutable and _name(node.target) not in operators.NEVER_WRITING


def _may_alias(node: Any) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return True
    if _name(node.target) == "einsum":
        return len(node.args[1]) == 1
    is_view = any(result.alias_info for result in node.target._schema.returns)
    return is_view or _name(node.target) in operators.MAY_RETURN_OPERAND


def _mutates_shared(node: Any) -> bool:
    """Whether the node writes to memory that something else can see. If not, it acts as its pure twin."""
    if not _is_mutation(node):
        return False
    user, target = node, node.args[0]
    while isinstance(target, torch.fx.Node) and target.op == "call_function":
        if any(other > user or _may_alias(other) for other in target.users if other is not user):
            break
        if not _may_alias(target):
            return False
        if target.target is operator.getitem:
            break
        user, target = target, target.args[0]
    return True


def _written(graph: Any) -> set[Any]:
    """The nodes that the graph writes to, directly or through their views."""
    written: set[Any] = set()
    for node in reversed(graph.nodes):
        is_written_view = node in written and node.op == "call_function" and _may_alias(node)
        if _mutates_shared(node) or is_written_view:
            written.update(node.all_input_nodes[:1])
    return written


class _Importer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(self, module: Any, arguments: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        live = _live(module.graph)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op == "call_function" and node in live:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                paths = [None, *(path for path, _ in node.meta.get("nn_module_stack", {}).values())]
                source = diagnostics.source_of(node.name, node.meta.get("stack_trace"), paths[-1])
                with diagnostics.importing(self.graph, source, _name(node.target), args):
                    values[node] = self._call(node, args, kwargs)
        return torch.fx.map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _call(self, node: Any, args: Any, kwargs: Any) -> Any:
        name, expected = _name(node.target), node.meta.get("val")
        if node.target is operator.getitem:
            require(args[0][args[1]] is not None, "this result serves only training, and is not computed")
            return args[0][args[1]]
        if name in _SCOPES:
            return self.run(args[_SCOPES[name]], args[_SCOPES[name] + 1 :])
        if name in HIGHER_ORDER:
            return HIGHER_ORDER[name](self.graph, self.run, *args)
        if _is_size(node):
            return operators.size_arithmetic(self.graph, name, args)
        if custom.function_for(node.target):
            return self._checked(custom.apply(self.graph, node, args, kwargs), expected)
        positional, named = list(args), {}
        for formal in node.target._schema.arguments[len(args) :]:
            value = kwargs.get(formal.name, formal.default_value)
            if not formal.kwarg_only:
                positional.append(value)
            elif formal.name not in _IGNORED_ARGUMENTS and value != formal.default_value:
                named[formal.name] = operators.with_found_sizes(value, node.kwargs.get(formal.name), formal)
        if name not in operators.TAKING_ITEMS:
            formals = node.target._schema.arguments
            positional[: len(args)] = map(operators.with_found_sizes, args, node.args, formals)
        call = Call(self.graph, name.partition(".")[0], node)
        translation = (COMPLEX_TRANSLATIONS if is_complex(node) else TRANSLATIONS)[name]
        return self._checked(translation(call, *positional, **named), expected)

    def _checked(self, result: Any, expected: Any) -> Any:
        """The result in the type that PyTorch inferred. Its shape must be PyTorch's too."""
        if isinstance(result, tuple | list):
            return [self._checked(own, theirs) for own, theirs in zip(result, expected, strict=True)]
        if result is None:
            return None
        if all(isinstance(size, int) for size in expected.shape) and not same_shape(
            result.shape, expected.shape
        ):
            raise InputError(f"it gives the shape {text(result.shape)}, not PyTorch's {list(expected.shape)}")
        return result.to(element_type(expected.dtype.to_real()))


def _live(graph: Any) -> set[Any]:
    """The nodes that the outputs and the checks on data depend on."""
    live = {graph.output_node(), *filter(_checks_data, graph.nodes)}
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.all_input_nodes)
    return live
