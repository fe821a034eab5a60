"""Holds a graph's outputs to the promise of accuracy, against float64.

An output may have 20 times the error of eager PyTorch in the graph's own types. Eager can be lucky, above all
with few or equal values, so before an output fails, the float64 run is repeated with random errors of the
size that each step's rounding allows. An ill-conditioned graph magnifies those as it does any others.

An outlier or a mask gives the elements that it reaches large errors, which would excuse all the rest. So
those elements are judged apart from the others.
"""

import math
from dataclasses import replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.fuzz.data import outlier_of
from tests.fuzz.graph import FLOATS, Rounding

FACTOR = 20
_NOISY_RUNS = 4
_TF32_ROUNDOFF = 2.0**-11
# A convolution may have eager's largest error at any element, and that is about four roundings of its terms.
_CONVOLUTION_ROUNDOFF = 2.0**-22
_HUGE = 1e3  # times an output's median size
_DOUBLES = dict.fromkeys(FLOATS, torch.float64)


def complaints(graph, call, outputs, has_tf32=False):
    """What is wrong with the `outputs` of one call. With `has_tf32`, convolutions may use it."""
    eager, exact = graph.run(call.inputs), in_float64(graph, call.inputs)
    if [(y.shape, y.dtype) for y in outputs] != [(y.shape, y.dtype) for y in eager]:
        return [f"the outputs are {_described(outputs)}, and not {_described(eager)}"]
    reaches = _reaches(graph, call, exact)

    def against(runs):
        found = []
        for number, name in enumerate(graph.outputs):
            peers = [run[number].double() for run in runs]
            factor = 0 if name in graph.exact else FACTOR
            if complaint := _complaint(outputs[number], exact[number], peers, *reaches[number], factor):
                found.append(f"{name}{complaint}")
        return found

    if not against([eager]):
        return []
    noise = _Noise(graph.seed, has_tf32)
    noisy = (in_float64(graph, call.inputs, noise) for _ in range(_NOISY_RUNS))
    return against([eager, _with_overflowing_scores(graph, call.inputs, eager), *noisy])


def _with_overflowing_scores(graph, inputs, eager):
    """Eager's outputs, but not finite where attention's formula overflows in the graph's own types.

    The fused kernel may then give a finite value with no right digit, if a partial sum came to -inf first.
    """
    with sdpa_kernel(SDPBackend.MATH):
        by_formula = graph.run(inputs)
    return [torch.where(y.isfinite(), fused, y) for y, fused in zip(by_formula, eager, strict=True)]


def in_float64(graph, inputs, noise=None):
    def apply(step, operands):
        if step.rounding is Rounding.EAGER:
            return _widened(step.apply({name: x.to(graph.dtypes[name]) for name, x in operands.items()}))
        operands, dtype = {name: _widened(x) for name, x in operands.items()}, graph.dtypes[step.name]
        if noise is None or step.rounding is Rounding.NONE:
            return step.apply(operands, _DOUBLES)
        operands = {name: noise.on_operand(x, dtype, step.rounding) for name, x in operands.items()}
        return noise.on_result(step.apply(operands, _DOUBLES), dtype)

    # PyTorch defines attention by its formula. The fused kernel skips some blocks of weights that are zero.
    with sdpa_kernel(SDPBackend.MATH):
        return graph.run(inputs, apply=apply)


class _Noise:
    def __init__(self, seed, has_tf32):
        self._generator = torch.Generator().manual_seed(seed)
        self._in_convolutions = _TF32_ROUNDOFF if has_tf32 else _CONVOLUTION_ROUNDOFF

    def on_operand(self, x, dtype, rounding):
        if rounding is Rounding.RESULT or not x.is_floating_point():
            return x
        least = self._in_convolutions if rounding is Rounding.CONVOLUTION else 0
        return self._perturbed(x, max(_roundoff(dtype), least))

    def on_result(self, y, dtype):
        y = self._perturbed(y, _roundoff(dtype))
        return torch.where(y.abs() > torch.finfo(dtype).max, y * math.inf, y)

    def _perturbed(self, x, roundoff):
        """Equal values round alike, and then a mean does not shrink their errors. So one part is shared."""
        own, shared = (2 * torch.rand(shape, generator=self._generator) - 1 for shape in (x.shape, ()))
        return x * (1 + roundoff * (own + shared).double())


def _reaches(graph, call, exact):
    """For each output: the elements that the plant may reach, those that go unjudged, and those it spoils."""
    plant = call.plant
    if plant is None:
        return [(torch.zeros_like(y, dtype=torch.bool),) * 3 for y in exact]
    outlier = outlier_of(graph.dtypes[plant.input])
    clean = in_float64(graph, call.clean)
    with_nan, with_outlier = (
        exact
        if str(value) == str(plant.value)
        else in_float64(graph, replace(plant, value=value).into(call.clean))
        for value in (math.nan, outlier)
    )
    reaches = []
    for y, y_clean, y_nan, y_outlier in zip(exact, clean, with_nan, with_outlier, strict=True):
        reached, nothing = (y != y_clean) | (y_nan != y_clean), torch.zeros_like(y, dtype=torch.bool)
        if math.isnan(plant.value):
            # PyTorch also spreads a NaN through weights of zero, which a library need not do.
            reaches.append((reached, nothing, y.isnan() & (y_outlier != y_clean)))
        elif abs(plant.value) > outlier:
            # What overflows, and what then becomes a NaN, depends on the order of the arithmetic.
            reaches.append((reached, reached, nothing))
        else:
            reaches.append((reached, nothing, nothing))
    return reaches


def _complaint(output, exact, peers, reached, unjudged, spoiled, factor):
    """`peers` are right results. The first is eager's."""
    result, exact, finfo = output.double(), exact.double(), torch.finfo(output.dtype)

    def about(wrong, why):
        at = tuple(wrong.nonzero()[0].tolist())
        values = f"is {result[at]:.9g}, in float64 {exact[at]:.9g}, in eager {peers[0][at]:.9g}"
        return f"{list(at)} {values}: {why} ({int(wrong.sum())} of {wrong.numel()} elements)"

    if (lost := spoiled & peers[0].isnan() & result.isfinite()).any():
        return about(lost, "a NaN is lost")
    judged = ~unjudged & torch.stack([exact, *peers]).isfinite().all(0)
    if not judged.any():
        return None
    if (stray := judged & ~result.isfinite()).any():
        return about(stray, "it should be finite")

    error, usual = (result - exact).abs(), (torch.stack(peers) - exact).abs().amax(0)
    apart = reached | (exact.abs() > _HUGE * max(exact[judged].abs().median(), 1))
    allowed = torch.where(apart, _most(usual[judged]), _most(usual[judged & ~apart]))
    allowed = factor * allowed.maximum(finfo.eps / 2 * exact.abs().clamp(min=finfo.smallest_normal))
    if (wrong := judged & (error > allowed)).any():
        excess = torch.where(wrong, error / allowed, 0)
        return about(wrong, f"up to {excess.max():.2g} times the allowed error")
    return None


def _most(errors):
    return errors.max() if errors.numel() else errors.new_zeros(())


def _roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def _widened(x):
    return x.double() if x.is_floating_point() else x


def _described(outputs):
    return ", ".join(f"{y.dtype}{list(y.shape)}" for y in outputs)
