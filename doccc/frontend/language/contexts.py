"""How many tokens a language model's library holds, and how many one call may add."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from doccc.frontend import ports
from doccc.frontend.sizes import require
from doccc.ir.signature import Signature
from doccc.options import ImportOptions

_DEFAULT_CONTEXT = 4096
_ORIGINAL_LIMIT = "original_max_position_embeddings"
_POSITION_LIMITS = (
    "max_target_positions",
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "context_length",
)


def chosen_context(setting: Callable[[str], Any], wanted: int | None, switch: int | None = None) -> int:
    """`setting` gives a value of the model's configuration by its name, or None.

    `switch` is the length past which the model's own graph is seen to change its rotary embedding.
    """
    most = _first_length(map(setting, _POSITION_LIMITS))
    context = wanted or min(most or _DEFAULT_CONTEXT, _DEFAULT_CONTEXT)
    require(context <= (most or context), f"the model has {most} positions, so --context cannot be {context}")
    switch = switch or _longrope_switch(setting) or context
    require(
        not wanted or wanted <= switch,
        f"past {switch} tokens the model's longrope computes its cache anew: give --context {switch} or less",
    )
    return min(context, switch)


def _longrope_switch(setting: Callable[[str], Any]) -> int | None:
    """Older configurations spell its parameters, and even its type, otherwise. All have its two factors."""
    rotation = setting("rope_parameters") or setting("rope_scaling")
    if not (isinstance(rotation, dict) and rotation.get("long_factor")):
        return None
    return _first_length([rotation.get(_ORIGINAL_LIMIT), setting(_ORIGINAL_LIMIT)])


def _first_length(values: Iterable[Any]) -> int | None:
    return next((int(n) for n in values if isinstance(n, int | float) and 1 <= n < math.inf), None)


def ranges_for(options: ImportOptions, context: int) -> dict[str, tuple[int, int]]:
    """That of `tokens` is all that the user's options may change of the functions' signatures."""
    ports.known_options(options, ["tokens"], [])
    others = options.state, options.dynamic_shapes, options.input_names, options.output_names, options.bounds
    require(not any(others), "a language model's inputs, outputs and state are fixed; give only its context")
    low, high, step = options.range_of("tokens") or (1, context, 1)
    require(low == step == 1, "generating adds one token at a time: give --dim tokens=1..N")
    return {"tokens": (1, min(high, context)), "past": (0, context - 1), "source": (1, context)}


def when_full(context: int) -> str:
    """The text of the condition on `past + tokens`, from which the caches take their capacity."""
    return f"the context holds {context} tokens. Reset the state, or compile with a larger --context"


def check_growth(decode: Signature) -> None:
    growths = (port.growth for port in decode.state if port.growth)
    totals = {growth.next for growth in growths if growth.next != growth.length}
    require(len(totals) == 1, "the model's caches do not all grow by the tokens that it is given")
