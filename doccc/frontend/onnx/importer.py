"""Walks an ONNX graph, inlining its functions."""

import graphlib
import re
from collections import ChainMap, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path

import onnx

from doccc.errors import InputError
from doccc.frontend import diagnostics, limits, ports
from doccc.frontend.custom import custom_operator
from doccc.frontend.graph import Graph, Tensor
from doccc.frontend.onnx import contrib, operators, schemas
from doccc.frontend.onnx.decoders import with_whole_mask
from doccc.frontend.onnx.inputs import input_shapes
from doccc.frontend.onnx.loading import array_of, check_text, dense_array, element_type, read_model
from doccc.frontend.onnx.node import TRANSLATIONS, AnyRank, Node, Value, attribute_value
from doccc.frontend.onnx.state import StatePlan, StateTensor, plan_state
from doccc.frontend.ops.caches import View
from doccc.frontend.sizes import require
from doccc.frontend.unification import with_unified_sizes
from doccc.ir.expr import holds
from doccc.ir.index import Index
from doccc.ir.nests import Source
from doccc.ir.program import Program
from doccc.ir.signature import Signature
from doccc.ir.types import Array
from doccc.options import ImportOptions

OLDEST_OPSET = 7
NEWEST_OPSET = 29

_STANDARD = ("", "ai.onnx")


def import_onnx(model: onnx.ModelProto | Path, options: ImportOptions) -> Program:
    source = OnnxModel(model, options)
    return source.imported(plan_state(options.state, [source]))


class OnnxModel:
    """A model that is read and checked, with the shapes of its `inputs` and the names of its `outputs`."""

    def __init__(
        self, model: onnx.ModelProto | Path, options: ImportOptions, path: Path | None = None
    ) -> None:
        """`path` is the file that a ModelProto was read from, beside which its external data lie."""
        self._options = options
        self._path = path = model if isinstance(model, Path) else path
        self._proto = proto = read_model(model) if isinstance(model, Path) else model
        require(proto.graph.output, f"{path or 'the model'} has no graph with outputs")
        limits.check_nodes(len(proto.graph.node))
        check_text(proto)
        opset, newest = _opset(proto.opset_import), min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        require(proto.opset_import, f"{path or 'the model'} names no opset; the file may be cut off")
        require(opset <= newest, f"the model has opset {opset}, but the newest that doccc knows is {newest}")
        _Importer(Graph(), proto, path).check_supported(proto.graph.node, opset)

        self._weights = _initializers(proto.graph, path)
        declared = [value for value in proto.graph.input if value.name not in self._weights]
        names = ports.renamed([value.name for value in declared], options.input_names, "input")
        require(len(set(names)) == len(names), "two of the model's inputs have one name")
        self._declared = dict(zip(names, with_whole_mask(declared), strict=True))
        self.inputs = dict(zip(names, input_shapes(self._declared, options), strict=True))
        self.outputs = ports.renamed([v.name for v in proto.graph.output], options.output_names, "output")
        self._limits: list[tuple[Index, str]] = []

    def require(self, margin: Index, reason: str) -> None:
        """Has each call refuse the sizes at which `margin`, of those in `inputs`, is negative."""
        self._limits.append((margin, reason))

    def stateless(self, caches: Mapping[str, int]) -> Signature:
        """Its signature with no state, where the inputs in `caches` grow along these axes as state would."""
        return self._program(StatePlan({}, {}, caches)).signature

    def imported(self, plan: StatePlan) -> Program:
        return diagnostics.check_reads(self._program(plan))

    def _program(self, plan: StatePlan) -> Program:
        return with_unified_sizes(partial(self._build, plan), chain(*self.inputs.values()), self._options)

    def _build(self, plan: StatePlan, graph: Graph) -> Program:
        proto, state = self._proto, {}
        scope = _Scope(_opset(proto.opset_import))
        for margin, reason in self._limits:
            graph.require(holds([graph.rules.declared(margin)]), reason)
        for name, value in self._declared.items():
            shape, dtype = self.inputs[name], element_type(value.type.tensor_type.elem_type)
            if name in plan.types:
                state[name] = StateTensor.read(graph, name, shape, dtype, plan.types[name])
            scope.values[value.name] = state[name].value if name in state else graph.input(name, shape, dtype)
            if name in plan.future_caches:
                given = scope.values[value.name]
                assert isinstance(given, Tensor)
                graph.caches[given.buffer.name] = given, plan.future_caches[name]
        results = _Importer(graph, proto, self._path).run_graph(proto.graph, self._weights, scope)
        outputs = list(zip(self.outputs, map(_checked_output, proto.graph.output, results), strict=True))
        for output, tensor in outputs:
            if fed := plan.feeds.get(output):
                (state.get(fed) or StateTensor.unread(fed, tensor, plan.types[fed])).feed(tensor)
        return graph.finish((name, tensor) for name, tensor in outputs if name not in plan.feeds)


def _initializers(graph: onnx.GraphProto, path: Path | None) -> dict[str, Array]:
    dense = {tensor.name: array_of(tensor, path) for tensor in graph.initializer}
    return dense | {sparse.values.name: dense_array(sparse, path) for sparse in graph.sparse_initializer}


def _checked_output(declared: onnx.ValueInfoProto, value: Value) -> Tensor:
    if not isinstance(value, Tensor):
        raise InputError(f"the output {declared.name!r} is not a tensor")
    AnyRank.refuse(value)
    code = declared.type.tensor_type.elem_type
    if code and element_type(code) is not value.dtype:
        raise InputError(
            f"the output {declared.name!r} is declared {element_type(code)}, but is {value.dtype}"
        )
    return value


def _opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int:
    return next((entry.version for entry in imports if entry.domain in _STANDARD), 0)


@dataclass(frozen=True)
class _Scope:
    """What names mean inside one graph or function body."""

    opset: int
    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    prefix: str = ""
    owner: Source | None = None  # the node that a standard operator's own body is credited to

    def value(self, name: str) -> Value | None:
        require(not name or name in self.values, f"nothing defines {name!r}")
        return self.values[name] if name else None


class _Importer:
    def __init__(self, graph: Graph, model: onnx.ModelProto, path: Path | None) -> None:
        self.graph = graph
        self.path = path
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    def check_supported(self, nodes: Iterable[onnx.NodeProto], opset: int) -> None:
        missing: dict[str, list[str]] = defaultdict(list)
        for count, (node, version) in enumerate(self._reachable(nodes, opset), start=1):
            limits.check_nodes(count)
            if self._function(node) or custom_operator(node.domain, node.op_type):
                continue
            operator, schema = _operator(node), _schema(node, version)
            is_known = schema and (operator in TRANSLATIONS or schemas.has_body(schema))
            if not is_known or operator in operators.REFUSED:
                missing[operator].append(_name(node))
        if missing:
            raise diagnostics.unsupported(missing, operators.REFUSED)

    def _reachable(
        self,
        nodes: Iterable[onnx.NodeProto],
        opset: int,
        callers: Sequence[onnx.FunctionProto] = (),
        depth: int = 0,
    ) -> Iterator[tuple[onnx.NodeProto, int]]:
        """Each node with its opset, as often as it will be imported."""
        limits.check_nesting(depth)
        for node in nodes:
            yield node, opset
            if function := self._function(node):
                require(
                    all(function is not f for f in callers), f"the function {function.name!r} calls itself"
                )
                version = _opset(function.opset_import) or opset
                yield from self._reachable(function.node, version, (*callers, function), depth + 1)
            for graph in _subgraphs(node):
                yield from self._reachable(graph.node, opset, callers, depth + 1)

    def _function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        if custom_operator(node.domain, node.op_type):
            return None
        return self.functions.get((node.domain, node.op_type, node.overload))

    def run_graph(self, graph: onnx.GraphProto, weights: Mapping[str, Array], scope: _Scope) -> list[Value]:
        scope.values.update((name, self.graph.constant(array)) for name, array in weights.items())
        return self._run(graph.node, scope, [value.name for value in graph.output])

    def _run_subgraph(
        self, outer: _Scope, graph: onnx.GraphProto, inputs: Sequence[Value], view: View | None = None
    ) -> list[Value]:
        weights = _initializers(graph, self.path)
        names = [value.name for value in graph.input if value.name not in weights]
        require(len(names) == len(inputs), f"its subgraph takes {len(names)} inputs, not {len(inputs)}")
        given: dict[str, Value | None] = dict(zip(names, inputs, strict=True))
        values = outer.values
        if view:
            read = {name: x for name in _outer_reads(graph) if isinstance(x := values.get(name), Tensor)}
            values = values.new_child(dict(zip(read, view(list(read.values())), strict=True)))
        return self.run_graph(graph, weights, replace(outer, values=values.new_child(given)))

    def _run(self, nodes: Sequence[onnx.NodeProto], scope: _Scope, outputs: Sequence[str]) -> list[Value]:
        for node in _in_order(nodes, scope.values):
            trace = next((p.value for p in node.metadata_props if p.key.endswith("stack_trace")), None)
            source = scope.owner or diagnostics.source_of(scope.prefix + _name(node), trace, _module(node))
            with diagnostics.importing(self.graph, source, node.op_type, map(scope.values.get, node.input)):
                results = self._call(_resolved(node, scope), [*map(scope.value, node.input)], scope, source)
                require(not any(node.output[len(results) :]), f"it has only {len(results)} outputs")
                for name, result in zip(node.output, results, strict=False):
                    require(name not in scope.values.maps[0], f"{name!r} is already defined")
                    if name:
                        scope.values[name] = result
        values = [scope.value(name) for name in outputs]
        require(None not in values, "an output has no value")
        return [value for value in values if value is not None]

    def _call(
        self, node: onnx.NodeProto, inputs: list[Value | None], scope: _Scope, source: Source
    ) -> Sequence[Value]:
        if custom := custom_operator(node.domain, node.op_type):
            from doccc.frontend.numpy.operators import apply_operator

            attributes = {each.name: attribute_value(each, self.path) for each in node.attribute}
            return apply_operator(self.graph, custom, inputs, attributes)
        if function := self._function(node):
            return self._inline(function, node, inputs, _Scope(scope.opset, prefix=f"{source.name}/"))
        operator, schema = _operator(node), _schema(node, scope.opset)
        if schema is None or operator in operators.REFUSED:
            raise InputError(f"it is not supported ({operators.REFUSED.get(operator, 'not in this opset')})")
        oldest = _schema(node, max(scope.opset, OLDEST_OPSET))
        is_current = oldest and oldest.since_version == schema.since_version
        require(is_current, f"opset {scope.opset} is too old; convert the model to {OLDEST_OPSET} or later")
        schemas.check(schema, node, inputs)
        for value in inputs[operator == "Reshape" :]:
            AnyRank.refuse(value)
        view = Node(self.graph, node, schema, scope.opset, self.path, partial(self._run_subgraph, scope))
        if operator in TRANSLATIONS:
            results = TRANSLATIONS[operator](view, *inputs)
            return results if isinstance(results, tuple) else (results,)
        require(schemas.has_body(schema), "it is not supported")
        body = schemas.body_of(schema, node, inputs, scope.opset)
        return self._inline(body, node, inputs, _Scope(scope.opset, owner=source))

    def _inline(
        self, function: onnx.FunctionProto, node: onnx.NodeProto, inputs: list[Value | None], scope: _Scope
    ) -> list[Value]:
        require(len(inputs) <= len(function.input), f"it cannot take {len(inputs)} inputs")
        scope.values.update(dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False)))
        attributes = {a.name: a for a in (*function.attribute_proto, *node.attribute)}
        scope = replace(scope, opset=_opset(function.opset_import) or scope.opset, attributes=attributes)
        # A standard operator's body need not define the outputs that the node leaves out.
        wanted = [
            own if name else function.output[0]
            for own, name in zip(function.output, node.output, strict=False)
        ]
        return self._run(function.node, scope, wanted)


def _operator(node: onnx.NodeProto) -> str:
    """The operator's name, after its domain unless that is ONNX's own."""
    return node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"


def _schema(node: onnx.NodeProto, opset: int) -> schemas.Schema | None:
    if node.domain in _STANDARD:
        return schemas.schema_of(node.op_type, opset) or contrib.SCHEMAS.get(node.op_type)
    if node.domain == operators.ml.DOMAIN:
        return schemas.newest_schema(node.op_type, node.domain)
    return contrib.SCHEMAS.get(_operator(node))


def _module(node: onnx.NodeProto) -> str | None:
    """PyTorch's exporter lists the paths of the modules around a node, and then the node's own name."""
    scopes = next((p.value for p in node.metadata_props if p.key.endswith("name_scopes")), "")
    paths: list[str] = re.findall(r"'([^']*)'", scopes)
    return paths[-2] if len(paths) > 1 else None


def _name(node: onnx.NodeProto) -> str:
    return node.name or next((name for name in node.output if name), node.op_type)


def _resolved(node: onnx.NodeProto, scope: _Scope) -> onnx.NodeProto:
    """The node with its references to the enclosing function's attributes filled in."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    resolved = onnx.NodeProto()
    resolved.CopyFrom(node)
    del resolved.attribute[:]
    for attribute in node.attribute:
        if value := scope.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            resolved.attribute.append(value)
            resolved.attribute[-1].name = attribute.name
    return resolved


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in _subgraphs(node):
        yield from _outer_reads(graph)


def _outer_reads(graph: onnx.GraphProto) -> Iterator[str]:
    own = {value.name for value in (*graph.input, *graph.initializer)}
    own.update(name for node in graph.node for name in node.output)
    return (name for node in graph.node for name in _reads(node) if name not in own)


def _in_order(nodes: Sequence[onnx.NodeProto], outer: Container[str]) -> list[onnx.NodeProto]:
    """The nodes in the model's own order, unless one comes before a node that it reads.

    A body may reuse one of the `outer` names, which keeps its outer meaning until the body defines it.
    """
    makers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    needs = {
        number: [makers[n] for n in _reads(node) if n in makers and (makers[n] < number or n not in outer)]
        for number, node in enumerate(nodes)
    }
    if all(maker < number for number, needed in needs.items() for maker in needed):
        return list(nodes)
    try:
        return [nodes[number] for number in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        cycle = " -> ".join(repr(_name(nodes[number])) for number in error.args[1])
        raise InputError(f"the graph has a cycle: {cycle}") from error
