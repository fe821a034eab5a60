"""Tells a model's iterations from its layers, which repeat just as well."""

from enum import IntEnum

import numpy as np

from doccc.trace.events import Kind
from doccc.trace.operators import Role
from doccc.trace.spans import Ints, Mask, Spans, most_common
from doccc.trace.timeline import Timeline

#: No layer has this many convolutions and attentions.
_MIXERS_OF_A_MODEL = 16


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
        return _most(names == most_common(names))


def _most(flags: Mask) -> bool:
    return 2 * int(flags.sum()) > len(flags)


def _nearly_all(flags: Mask) -> bool:
    return bool(flags.mean() >= 0.9)
