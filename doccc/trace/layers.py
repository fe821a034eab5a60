"""Tells a model's iterations from its layers, which repeat just as well."""

from enum import IntEnum

import numpy as np

from doccc.trace.events import Kind
from doccc.trace.operators import Role
from doccc.trace.spans import Ints, Mask, Spans, most_common, proper_divisors
from doccc.trace.timeline import Timeline

#: No layer has this many convolutions and attentions.
_MIXERS_OF_A_MODEL = 16
#: The most products and convolutions in one layer: a gated transformer block with its attention written out.
_STEPS_OF_A_LAYER = 10
#: How much longer than other pauses those between passes are. One or two long ones can be chance.
_MARGIN_OF_MANY_SEAMS, _MARGIN_OF_FEW_SEAMS = 1.1, 1.5


class Evidence(IntEnum):
    """What the repeats of a candidate look like."""

    LAYERS = 0
    REPEATS = 1  # Nothing of a model lies outside them, but nothing in them marks a whole pass.
    PASSES = 2  # Each runs a whole model.
    TOKENS = 3  # Each runs a language model and picks a token.


class Judge:
    def __init__(self, timeline: Timeline) -> None:
        events = timeline.events
        self._timeline = timeline
        self.model_times = timeline.times_of(Role.EMBEDDING, Role.PRODUCT, Role.MIXER, Role.NORM)
        backward = events.spans(
            np.flatnonzero(events.named(Role.BACKWARD.matches) & events.of_kind(Kind.OPERATOR))
        )
        self._backward_times = backward.start
        layers = timeline.times_of(Role.PRODUCT, Role.MIXER)
        self._forward_times = layers[backward.locate(layers) < 0]
        modules = events.outermost(np.flatnonzero(timeline.is_module))
        modules = modules[backward.locate(events.start[modules]) < 0]
        self._modules = events.spans(modules)
        self._module_names = events.name[modules]

    def evidence(self, spans: Spans) -> Evidence:
        def count(*roles: Role) -> Ints:
            return spans.count(self._timeline.times_of(*roles))

        forward = spans.count(self._forward_times) > 0
        embeds = forward & (count(Role.EMBEDDING) > 0)
        same_module = self._same_module(spans)
        if _nearly_all(forward & (count(Role.SAMPLING) > 0)) and (
            _nearly_all(embeds) or _nearly_all(count(Role.PREFILL, Role.DECODE) > 0)
        ):
            return Evidence.TOKENS
        if self._inside_module(spans):
            return Evidence.LAYERS
        if _nearly_all(forward & (spans.count(self._backward_times) > 0)):
            return Evidence.PASSES
        if same_module is not None:
            return Evidence.PASSES if same_module else Evidence.LAYERS

        sizes = spans.count(self.model_times)
        alike = sizes == most_common(sizes)
        if _most(alike) and (_nearly_all(embeds) or _nearly_all(count(Role.MIXER) >= _MIXERS_OF_A_MODEL)):
            return Evidence.PASSES
        # A stem before the repeats, or a head after them, makes them the middle of one model.
        if alike.all() and sizes.sum() == len(self.model_times):
            return Evidence.REPEATS
        return Evidence.LAYERS

    def may_be_layer(self, spans: Spans) -> bool:
        """Whether the last repeat is small enough for a layer, and could take its own output as its input."""
        products, mixers, attentions = self._counts_in_last(spans, Role.PRODUCT, Role.MIXER, Role.ATTENTION)
        has_stem = products > 0 and mixers > attentions
        if has_stem or attentions > 1 or not 0 < products + mixers <= _STEPS_OF_A_LAYER:
            return False
        events = self._timeline.events
        rows = np.flatnonzero((events.shape > 0) & (spans[np.array([-1])].locate(events.start) >= 0))
        shapes = (events.shapes[shape] for shape in events.shape[rows[np.argsort(events.start[rows])]])
        weights = [shape.weight for shape in shapes if len(shape.weight) > 1]
        return not weights or weights[0][1] in (1, weights[-1][0])  # A depthwise filter takes any width.

    def is_transformer_block(self, spans: Spans) -> bool:
        """Of repeats that may be layers: whether they attend and normalize, and so are no model alone."""
        return all(self._counts_in_last(spans, Role.ATTENTION, Role.NORM))

    def _counts_in_last(self, spans: Spans, *roles: Role) -> list[int]:
        return [int(spans.count(self._timeline.times_of(role))[-1]) for role in roles]

    def _inside_module(self, spans: Spans) -> bool:
        holder = self._modules.locate(spans.start)
        inside = holder >= 0
        inside[inside] = self._modules.start[holder[inside]] < spans.start[inside]
        return _most(inside)

    def _same_module(self, spans: Spans) -> bool | None:
        """Whether the spans begin with the same instance of a module. None if few call any."""
        first, last = spans.bounds(self._modules.start)
        if not _most(last > first):
            return None
        names = self._module_names[first[last > first]]
        # Spans with no module in them are what a loop does between its passes, as a beam search does.
        return _most(names == most_common(names)) and _nearly_all(last > first)


def passes_by_pauses(layers: Spans) -> Spans | None:
    """Groups identical layers into passes, if the host pauses longer after every so many of them.

    Leaving a model and entering it again takes more Python than going from one layer to the next.
    """
    pauses = np.append(0, layers.start[1:] - layers.end[:-1])  # before each layer
    for depth in proper_divisors(len(layers))[1:]:
        table = pauses.reshape(-1, depth)
        # The first pass runs cold, so a seam is set beside the pass after it, and only the pause before it.
        seams, others = table[1:, 0], np.maximum(table[1:, 1:].max(axis=1), table[:-1, -1])
        margin = _MARGIN_OF_MANY_SEAMS if len(seams) > 2 else _MARGIN_OF_FEW_SEAMS
        if (seams > margin * others).mean() >= 0.75:
            return Spans(layers.start[::depth], layers.end[depth - 1 :: depth])
    return None


def _most(flags: Mask) -> bool:
    return 2 * int(flags.sum()) > len(flags)


def _nearly_all(flags: Mask) -> bool:
    return bool(flags.mean() >= 0.9)
