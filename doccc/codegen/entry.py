"""The unit that exports a library's C ABI: its signatures as tables, and entry.h under its own name."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from doccc.codegen.c_index import c_index
from doccc.codegen.c_text import C_TYPES, Writer, c_call, c_const
from doccc.codegen.header import header_text
from doccc.codegen.names import c_string
from doccc.codegen.state import shared_state, state_tables
from doccc.ir.expr import Apply, Const, Expr, Holds, IndexValue
from doccc.ir.index import Dim, Index, Symbolic, upper
from doccc.ir.signature import Port, Role, Signature
from doccc.ir.traversal import postorder
from doccc.runtime.metadata import SignatureRecord

# The public header comes first, so that the compiler checks these definitions against it.
_ENTRY = """\
#pragma GCC visibility push(default)
{header}
#pragma GCC visibility pop

#include "doccc/entry.h"
#include "doccc/{arithmetic}"

namespace doccc {{

{state_tables}

const int check_count = {check_count};
{fault_places}

const int function_count = {function_count};
extern const doccc_signature* const all_signatures[];

{functions}
const doccc_signature* const all_signatures[] = {{{signatures}}};
const Function functions[] = {{{descriptions}}};

}}  // namespace doccc

struct {name}_context : doccc::Context {{}};
struct {name}_state : doccc::State {{}};

extern "C" {{

int {name}_create({name}_context** context, const doccc_options* options) {{
  return doccc::entry::create(context, options);
}}
int {name}_run({name}_context* context, const void* const* inputs, void* const* outputs, doccc_call* call) {{
  return doccc::entry::run(context, inputs, outputs, call);
}}
int {name}_synchronize({name}_context* context) {{ return doccc::entry::synchronize(context); }}
int {name}_cancel({name}_context* context) {{ return doccc::entry::cancel(context); }}
void {name}_destroy({name}_context* context) {{ doccc::entry::destroy(context); }}
const char* {name}_last_error(void) {{ return doccc::last_error(); }}
const doccc_signature* {name}_signature(void) {{ return doccc::all_signatures[0]; }}
const doccc_signature* {name}_function(const char* name) {{ return doccc::entry::function_named(name); }}
int {name}_function_output_shape(const doccc_signature* function, const int64_t* dims, int output,
                                 int64_t* shape) {{
  int64_t checked[{dim_count} + 1];
  return doccc::entry::output_shape(function, dims, checked, output, shape);
}}
int {name}_output_shape(const int64_t* dims, int output, int64_t* shape) {{
  return {name}_function_output_shape(nullptr, dims, output, shape);
}}
int {name}_state_create({name}_context* context, {name}_state** state) {{
  return doccc::entry::create_state(context ? context->engine : nullptr, state);
}}
int {name}_state_reset({name}_state* state) {{ return doccc::entry::reset_state(state); }}
int {name}_state_copy({name}_state* to, const {name}_state* from) {{
  return doccc::entry::copy_state(to, from);
}}
int {name}_state_length(const {name}_state* state, int tensor, int64_t* length) {{
  return doccc::entry::state_length(state, tensor, length);
}}
int {name}_state_read(const {name}_state* state, int tensor, void* data) {{
  return doccc::entry::read_state(state, tensor, data);
}}
int {name}_state_write({name}_state* state, int tensor, const void* data) {{
  return doccc::entry::write_state(state, tensor, data);
}}
void {name}_state_destroy({name}_state* state) {{ doccc::entry::destroy_state(state); }}

__attribute__((visibility("default"))) extern const doccc::PrivateTable {name}_private = {{
    doccc::PrivateTable::current_version, {region_count}, doccc::entry::time_each_region,
    doccc::entry::peek, doccc::entry::poll_on}};

}}
"""

_FUNCTION = """\
namespace function{number} {{
{tables}

{conditions}
static void input_shape(const int64_t* dims, int input, int64_t* shape) {{
  switch (input) {{
{input_shapes}
  }}
}}

static void output_room(const int64_t* dims, int output, int64_t* shape) {{
  switch (output) {{
{rooms}
  }}
}}

static void output_shape(const int64_t* dims, int output, int64_t* shape) {{
  switch (output) {{
{shapes}
  }}
}}

static size_t filled_bytes(const int64_t* dims, int output) {{
  switch (output) {{
{bytes}
  }}
  return 0;
}}

static void set_lengths(const int64_t* dims, int64_t* lengths) {{
{lengths}
}}

{state_uses}
constexpr Function description = {{
    signature, {inner_dim_count}, state_uses, {state_count}, {has_caches}, check_conditions,
    input_shape, output_room, output_shape, filled_bytes, set_lengths}};
}}  // namespace function{number}
"""

EXPORTS = (
    "create",
    "run",
    "synchronize",
    "cancel",
    "destroy",
    "last_error",
    "signature",
    "function",
    "output_shape",
    "function_output_shape",
    *(f"state_{verb}" for verb in ("create", "reset", "copy", "length", "read", "write", "destroy")),
    "private",
)


def entry_source(
    signatures: Sequence[Signature],
    records: Sequence[SignatureRecord],
    region_count: int,
    fault_places: Sequence[str],
) -> str:
    """`signatures` and `records` describe the same functions."""
    state = shared_state({r.function: s for r, s in zip(records, signatures, strict=True)})
    numbers = range(len(records))
    return _ENTRY.format(
        name=records[0].name,
        header=header_text(records),
        # The scalar operations take a while to compile, and only conditions need them.
        arithmetic="scalar.h" if any(signature.conditions for signature in signatures) else "index.h",
        state_tables="\n".join(state_tables(state)),
        check_count=len(fault_places),
        fault_places=_array("char* const", "fault_places", map(c_string, fault_places)),
        function_count=len(records),
        functions="\n".join(_function(n, signatures[n], records[n], state) for n in numbers),
        signatures=", ".join(f"&function{n}::signature" for n in numbers),
        descriptions=", ".join(f"function{n}::description" for n in numbers),
        dim_count=max(len(signature.dims) for signature in signatures),
        region_count=region_count,
    )


def _function(number: int, signature: Signature, record: SignatureRecord, state: Sequence[Port]) -> str:
    dims, tensors = signature.dims, {port.name: n for n, port in enumerate(state)}
    growths = {tensors[port.name]: port.growth for port in signature.state if port.growth}
    lengths = {tensor: dims.index(growth.length) for tensor, growth in growths.items() if growth.length}
    used = (tensors[port.name] for port in signature.state)
    return _FUNCTION.format(
        number=number,
        tables="\n".join(_tables(signature, record, state)),
        conditions=_condition_checks(signature),
        input_shapes="\n".join(_shapes(signature.arguments, dims)),
        rooms="\n".join(_shapes((_room(port, signature) for port in signature.outputs), dims)),
        shapes="\n".join(_shapes(signature.outputs, signature.all_dims)),
        bytes="\n".join(_bytes(signature.outputs, signature.all_dims)),
        lengths="\n".join(f"  lengths[{n}] = {_index(growth.next, dims)};" for n, growth in growths.items()),
        state_uses=_array(
            "StateUse", "state_uses", (f"{{{n}, {lengths.get(n, 'kNoLength')}}}" for n in used)
        ),
        inner_dim_count=len(signature.inner_dims),
        state_count=len(signature.state),
        has_caches="true" if growths else "false",
    )


def _condition_checks(signature: Signature) -> str:
    code = Writer()
    with code.block("static int check_conditions(const int64_t* dims)"):
        for condition in signature.conditions:
            with code.block():
                test = _computed(condition.test, signature.dims, code)
                sizes = ", ".join("%s=%lld" for _ in condition.dims)
                arguments = [f'"a condition fails at {sizes}: %s"']
                for dim in condition.dims:
                    arguments += [c_string(dim.name), f"(long long){_index(dim, signature.dims)}"]
                arguments.append(c_string(condition.text))
                code.line(f"if (!{test}) return fail(DOCCC_INVALID_ARGUMENT, {', '.join(arguments)});")
        code.line("return DOCCC_OK;")
    return code.text()


def _computed(root: Expr, dims: tuple[Dim, ...], code: Writer) -> str:
    """Writes the steps of an expression over the dimensions, and returns the name of its value."""
    names: dict[Expr, str] = {}
    for node in postorder(root):
        match node:
            case Const():
                value = c_const(node)
            case IndexValue(index):
                value = _index(index, dims)
            case Holds(guard):
                value = " && ".join(f"{_index(margin, dims)} >= 0" for margin in guard)
            case Apply():
                value = c_call(node, [names[operand] for operand in node.operands])
        names[node] = f"v{len(names)}"
        code.line(f"const {C_TYPES[node.dtype]} {names[node]} = {value};")
    return names[root]


def _tables(signature: Signature, record: SignatureRecord, shared: Sequence[Port]) -> Iterator[str]:
    own = {port.name: port for port in signature.state}
    state = [own.get(port.name, replace(port, growth=None)) for port in shared]
    for i, dim in enumerate(signature.dims):
        yield _struct("doccc_dim", f"dim{i}", c_string(dim.name), dim.low, dim.high)
    for role, ports in (
        ("input", signature.arguments),
        ("output", signature.outputs),
        ("state", state),
    ):
        for i, port in enumerate(ports):
            yield from _tensor(f"{role}{i}", port, signature.dims)

    counts = {"dim": len(signature.dims), "input": len(signature.arguments), "output": len(signature.outputs)}
    for role, count in counts.items():
        element = "doccc_dim* const" if role == "dim" else "doccc_tensor* const"
        yield _array(element, f"all_{role}s", (f"&{role}{i}" for i in range(count)))
    yield _array("doccc_tensor* const", "all_state", (f"&state{i}" for i in range(len(state))))
    yield _struct(
        "doccc_signature",
        "signature",
        *("DOCCC_ABI_VERSION", *counts.values(), c_string(record.target)),
        *(f"all_{role}s" for role in counts),
        *(len(state), "all_state", int(signature.is_random)),
        *("function_count", "all_signatures", c_string(record.function)),
    )


def _tensor(symbol: str, port: Port, dims: tuple[Dim, ...]) -> Iterator[str]:
    yield _array("int64_t", f"{symbol}_shape", (-1 if isinstance(n, Symbolic) else n for n in port.shape))
    filled = list(port.shape)
    if port.growth and port.growth.length:
        filled[port.growth.axis] = port.growth.length
    yield _array("int32_t", f"{symbol}_dims", (dims.index(n) if n in dims else -1 for n in filled))
    dtype = f"DOCCC_{port.dtype.numpy.name.upper()}"
    fields = (
        c_string(port.name),
        dtype,
        len(port.shape),
        port.dtype.size,
        f"{symbol}_shape",
        f"{symbol}_dims",
        int(port.role is not Role.READ),
    )
    yield _struct("doccc_tensor", symbol, *fields)


def _struct(kind: str, symbol: str, *fields: object) -> str:
    return f"const {kind} {symbol} = {{sizeof({kind}), {', '.join(map(str, fields))}}};"


def _array(element: str, symbol: str, values: Iterable[object]) -> str:
    return f"const {element} {symbol}[] = {{{', '.join(map(str, values)) or 0}}};"  # C++ has no empty array


def _shapes(ports: Iterable[Port], dims: tuple[Dim, ...]) -> Iterator[str]:
    for position, port in enumerate(ports):
        yield f"    case {position}:"
        for axis, size in enumerate(port.shape):
            yield f"      shape[{axis}] = {_index(size, dims)};"
        yield "      break;"


def _bytes(ports: Iterable[Port], dims: tuple[Dim, ...]) -> Iterator[str]:
    for position, port in enumerate(ports):
        yield f"    case {position}: return {_index(port.buffer.size * port.dtype.size, dims)};"


def _room(port: Port, signature: Signature) -> Port:
    return replace(port, shape=tuple(upper(n) if signature.is_found(n) else n for n in port.shape))


def _index(index: Index, dims: tuple[Dim, ...]) -> str:
    return c_index(index, lambda dim: f"dims[{dims.index(dim)}]")
