"""Checks nodes against ONNX's own definitions of the operators, and finds their function bodies."""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import onnx

from doccc.errors import InputError
from doccc.frontend.graph import Tensor
from doccc.frontend.onnx.loading import element_code
from doccc.frontend.onnx.node import Value
from doccc.frontend.sizes import require

Schema: TypeAlias = Any  # onnx.defs.OpSchema, whose type stubs leave out its function bodies


@cache
def schema_of(operator: str, opset: int) -> Schema | None:
    return onnx.defs.get_schema(operator, opset) if onnx.defs.has(operator, opset) else None


@cache
def newest_schema(operator: str, domain: str) -> Schema | None:
    """For a domain whose later versions only add attributes."""
    return onnx.defs.get_schema(operator, domain=domain) if onnx.defs.has(operator, domain) else None


def has_body(schema: Schema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def body_of(
    schema: Schema, node: onnx.NodeProto, inputs: Sequence[Value | None], opset: int
) -> onnx.FunctionProto:
    """The definition of an operator in terms of others."""
    is_fixed = schema.has_function
    versions = (
        schema.function_opset_versions if is_fixed else schema.context_dependent_function_opset_versions
    )
    version = max((v for v in versions if v <= opset), default=min(versions))
    if is_fixed:
        body = schema.get_function_with_opset_version(version)
    else:
        types = [_type_of(value).SerializeToString() for value in inputs]
        build = schema.get_context_dependent_function_with_opset_version
        try:
            body = build(version, node.SerializeToString(), types)
        except (onnx.shape_inference.InferenceError, RuntimeError) as error:
            raise InputError(
                f"ONNX does not define it for these operands and attributes ({error})"
            ) from error
    require(body, "ONNX does not define it for these operands and attributes")
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    function.attribute_proto.extend(
        a.default_value for a in schema.attributes.values() if a.default_value.type
    )
    return function


def _type_of(value: Value | None) -> onnx.TypeProto:
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return onnx.helper.make_tensor_type_proto(element_code(value.dtype), shape)


def check(schema: Schema, node: onnx.NodeProto, inputs: Sequence[Value | None]) -> None:
    """Refuses a node whose attributes, number of operands or operand types are not the operator's."""
    given = {attribute.name: attribute for attribute in node.attribute}
    for name, attribute in given.items():
        require(name in schema.attributes, f"it has no attribute {name!r} in this opset")
        require(
            attribute.type == int(schema.attributes[name].type), f"its attribute {name!r} has the wrong type"
        )
    for name, definition in schema.attributes.items():
        require(name in given or not definition.required, f"it needs the attribute {name!r}")
    require(schema.min_input <= len(inputs) <= schema.max_input, f"it cannot take {len(inputs)} inputs")
    allowed = {
        constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints
    }
    bound: dict[str, str] = {}
    for position, value in enumerate(inputs):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if value is None:
            require(
                formal.option == onnx.defs.OpSchema.FormalParameterOption.Optional,
                f"it needs its input {formal.name}",
            )
        elif value:
            own = _type_name(value)
            if own not in allowed.get(formal.type_str, [formal.type_str]):
                raise InputError(f"its input {formal.name} cannot be a {own}")
            if formal.is_homogeneous and bound.setdefault(formal.type_str, own) != own:
                raise InputError(f"it mixes {bound[formal.type_str]} and {own}")


def _type_name(value: Value) -> str:
    if isinstance(value, list):
        return f"seq({_type_name(value[0])})"
    return f"tensor({onnx.TensorProto.DataType.Name(element_code(value.dtype)).lower()})"
