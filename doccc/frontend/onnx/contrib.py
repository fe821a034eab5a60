"""ONNX Runtime's own operators, in the domain `com.microsoft`. ONNX has no schemas for these.

Each translation declares its operator's inputs and attributes, and so its nodes are checked like any other.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import onnx
from onnx.defs import OpSchema

from doccc.frontend.onnx.node import TRANSLATIONS, Translation

DOMAIN = "com.microsoft"

SCHEMAS: dict[str, OpSchema] = {}
"""By the operator's name with its domain, which is also its key in `TRANSLATIONS`."""

_TYPE_FAMILIES = {
    "bytes": "int8|uint8",
    "floats": "float|float16|bfloat16",
    "indices": "int32|int64",
}
_ATTRIBUTE_TYPES: dict[Any, OpSchema.AttrType] = {
    int: OpSchema.AttrType.INT,
    float: OpSchema.AttrType.FLOAT,
    str: OpSchema.AttrType.STRING,
    list[int]: OpSchema.AttrType.INTS,
    list[float]: OpSchema.AttrType.FLOATS,
    list[str]: OpSchema.AttrType.STRINGS,
}
_OPTIONS = {"?": OpSchema.FormalParameterOption.Optional, "*": OpSchema.FormalParameterOption.Variadic}

_T = TypeVar("_T", bound=Translation)


def translates_contrib(
    operator: str, inputs: str, /, required: str = "", domain: str = DOMAIN, **attributes: Any
) -> Callable[[_T], _T]:
    """Registers a translation with its operator's schema.

    `inputs` lists `name:types`, as in `"A:bytes scale:float bias?:float|float16"`. After a name, `?` marks an
    input that may be left out, and `*` one that repeats. Each attribute is given by its default, or by its
    type if it has none. `required` names those that a node must have.
    """
    formals = [entry.split(":") for entry in inputs.split()]
    schema = OpSchema(
        operator,
        domain,
        since_version=1,
        inputs=[_input(name) for name, _ in formals],
        type_constraints=[(name, _tensor_types(types), "") for name, types in formals],
        attributes=[_attribute(name, given, name in required.split()) for name, given in attributes.items()],
    )

    def register(translation: _T) -> _T:
        name = f"{domain}.{operator}" if domain else operator
        SCHEMAS[name], TRANSLATIONS[name] = schema, translation
        return translation

    return register


def _input(name: str) -> OpSchema.FormalParameter:
    option = _OPTIONS.get(name[-1], OpSchema.FormalParameterOption.Single)
    return OpSchema.FormalParameter(name.rstrip("?*"), name, param_option=option, is_homogeneous=False)


def _tensor_types(types: str) -> list[str]:
    spelled_out = "|".join(_TYPE_FAMILIES.get(name, name) for name in types.split("|"))
    return [f"tensor({name})" for name in spelled_out.split("|")]


def _attribute(name: str, given: Any, is_required: bool) -> OpSchema.Attribute:
    if given in _ATTRIBUTE_TYPES:
        return OpSchema.Attribute(name, _ATTRIBUTE_TYPES[given], required=is_required)
    return OpSchema.Attribute(name, onnx.helper.make_attribute(name, given))
