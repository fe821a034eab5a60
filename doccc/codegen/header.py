"""What a library tells its callers: the signature in its ELF section, and the C99 header."""

from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import msgspec

from doccc.codegen.formulas import formula_of
from doccc.codegen.names import c_string
from doccc.codegen.state import shared_state
from doccc.codegen.toolchain import INCLUDE
from doccc.ir.addressing import dims_in
from doccc.ir.conditions import Condition, passing_sizes
from doccc.ir.expr import holds
from doccc.ir.index import Index, Symbolic, upper
from doccc.ir.signature import Port, Role, Signature
from doccc.options import TargetName
from doccc.runtime.metadata import (
    ABI_VERSION,
    DimRecord,
    DTypeName,
    SignatureRecord,
    StateRecord,
    TensorRecord,
)

_HEADER = """\
/* A model compiled by doccc for {target}.
 *
{summary}
 */
#ifndef DOCCC_LIBRARY_{name}_H
#define DOCCC_LIBRARY_{name}_H

{shared_types}
#ifdef __cplusplus
extern "C" {{
#endif

/* A context serves one call at a time. Contexts share the weights. Each int returned is a doccc_status. */
typedef struct {name}_context {name}_context;

/* `options` may be NULL. */
int {name}_create({name}_context **context, const doccc_options *options);

/* Buffers are dense, row-major and aligned to their elements, and no output may overlap another buffer.
 * `call` may be NULL. On a GPU the work is only queued, unless the call is on host memory. */
int {name}_run({name}_context *context, const void *const *inputs, void *const *outputs, doccc_call *call);

/* Waits for the context's calls, and reports a fault that was raised on the device. */
int {name}_synchronize({name}_context *context);

/* Ends the call that another thread is making on the context, which then returns DOCCC_CANCELLED. It does
 * not wait for that, and has no effect if no call is under way. A signal's handler may call it. */
int {name}_cancel({name}_context *context);

void {name}_destroy({name}_context *context);

/* The cause of this thread's last failure. */
const char *{name}_last_error(void);

/* Describes the first function. */
const doccc_signature *{name}_signature(void);

/* Describes the function of this name, and selects it as a call's `function`. NULL if there is none. */
const doccc_signature *{name}_function(const char *name);

/* Writes the shape that an output has when the named dimensions are `dims`. Where the data decide a size,
 * this is the room that the output needs, and a call's `output_shapes` gives the shape that it filled. */
int {name}_output_shape(const int64_t *dims, int output, int64_t *shape);
int {name}_function_output_shape(const doccc_signature *function, const int64_t *dims, int output,
    int64_t *shape);

/* What the model keeps from call to call. A state serves one call at a time, on any context of its device. */
typedef struct {name}_state {name}_state;

int {name}_state_create({name}_context *context, {name}_state **state);
int {name}_state_reset({name}_state *state);
int {name}_state_copy({name}_state *to, const {name}_state *from);
void {name}_state_destroy({name}_state *state);

/* How far a cache among the signature's `state` is filled. A call may give that dimension as -1. */
int {name}_state_length(const {name}_state *state, int tensor, int64_t *length);

/* Copy one whole tensor of the signature's `state` to or from the host. */
int {name}_state_read(const {name}_state *state, int tensor, void *data);
int {name}_state_write({name}_state *state, int tensor, const void *data);

#ifdef __cplusplus
}}
#endif

#endif
"""


def describe_functions(
    signatures: Mapping[str, Signature], name: str, target: TargetName, machine: str, archs: Sequence[str]
) -> list[SignatureRecord]:
    state = shared_state(signatures)
    tensors = {port.name: position for position, port in enumerate(state)}

    def lengths(signature: Signature) -> dict[str, int]:
        caches = ((port.growth.length, port.name) for port in reversed(signature.state) if port.growth)
        return {dim.name: tensors[cache] for dim, cache in caches if dim}

    return [
        msgspec.structs.replace(
            describe(signature, name, target, machine, archs),
            function=function,
            functions=tuple(signatures),
            state=tuple(map(_state_record, state)),
            uses_state=bool(signature.state),
            lengths=lengths(signature),
        )
        for function, signature in signatures.items()
    ]


def _state_record(port: Port) -> StateRecord:
    whole = port.name, tuple(map(upper, port.shape)), cast(DTypeName, port.dtype.numpy.name)
    if not (growth := port.growth):
        return StateRecord(*whole)
    return StateRecord(*whole, growth.length.name if growth.length else port.name, growth.axis)


def describe(
    signature: Signature, name: str, target: TargetName, machine: str, archs: Sequence[str]
) -> SignatureRecord:
    """One function by itself, without what it shares with others."""

    def size(index: Index) -> int | str:
        if not isinstance(index, Symbolic):
            return int(index)
        if signature.is_found(index):
            return f"at most {upper(index)}"
        text = _plainest(index, signature).text
        for dim in signature.dims:
            text = text.replace(dim.text, dim.name)
        return text

    def tensor(port: Port) -> TensorRecord:
        is_bounded = any(map(signature.is_found, port.shape))
        dtype = cast(DTypeName, port.dtype.numpy.name)
        return TensorRecord(
            port.name, tuple(map(size, port.shape)), dtype, is_bounded, port.role is Role.WRITTEN
        )

    return SignatureRecord(
        abi_version=ABI_VERSION,
        name=name,
        target=target,
        machine=machine,
        archs=tuple(archs),
        dims=tuple(DimRecord(dim.name, dim.low, dim.high) for dim in signature.dims),
        inputs=tuple(map(tensor, signature.arguments)),
        outputs=tuple(map(tensor, signature.results)),
        is_random=signature.is_random,
        formulas={
            str(size(n)): formula_of(n) for p in signature.inputs for n in p.shape if isinstance(n, Symbolic)
        },
        conditions=tuple(condition.text for condition in signature.conditions),
        passing_sizes={dim.name: n for dim, n in passing_sizes(signature.conditions).items()},
    )


def _plainest(size: Symbolic, signature: Signature) -> Symbolic:
    """A dimension stands for any formula that a condition holds it equal to."""
    tests = [condition.test for condition in signature.conditions]
    never_above = (dim for dim in dims_in(size) if holds([size - dim]) in tests)
    return next((dim for dim in never_above if Condition(holds([dim - size]), "").always_holds), size)


def header_text(records: Sequence[SignatureRecord]) -> str:
    first = records[0]
    lines: list[str] = []
    for record in records:
        if len(records) > 1:
            lines += (f"function {c_string(record.function)}", *(f"  {line}" for line in _summary(record)))
        else:
            lines += _summary(record)
    for i, kept in enumerate(first.state):
        shape = "".join(f"[{n}]" for n in kept.shape)
        filled = f", filled to {c_string(kept.length)} along axis {kept.axis}" if kept.length else ""
        lines.append(f"state[{i}]: {c_string(kept.name)}, {kept.dtype}{shape}{filled}")
    return _HEADER.format(
        name=first.name,
        target=first.target,
        summary="\n".join(f" * {line}" for line in lines),
        shared_types=(INCLUDE / "doccc" / "abi.h").read_text(encoding="utf-8"),
    )


def _summary(record: SignatureRecord) -> Iterator[str]:
    for i, dim in enumerate(record.dims):
        yield f"dims[{i}]: {c_string(dim.name)}, {dim.min} to {dim.max}"
    yield from (f"condition: {c_string(condition)}" for condition in record.conditions)
    for array, tensors in (("inputs", record.inputs), ("outputs", record.outputs)):
        for i, tensor in enumerate(tensors):
            shape = "".join(f"[{n if isinstance(n, int) else c_string(n)}]" for n in tensor.shape)
            written = ", written" * tensor.is_written
            yield f"{array}[{i}]: {c_string(tensor.name)}, {tensor.dtype}{shape}{written}"
    if record.is_random:
        yield "It has random operators, which draw from a call's seed."
