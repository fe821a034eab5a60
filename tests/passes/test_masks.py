"""Every ordinary spelling of attention is one region, whose mask says which keys it may skip."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel, DynamicCache

from doccc.frontend import import_model
from doccc.ir.addressing import extents
from doccc.ir.index import upper
from doccc.ir.interpreter import run
from doccc.ir.types import DType
from doccc.options import ImportOptions
from doccc.passes.pipeline import optimize
from doccc.schedule.masks import Logits, heads_and_queries
from tests.frontend.support import draw, onnx_runtime, parse
from tests.frontend.torch_support import Function, assert_gives, normal
from tests.passes.models import Limits
from tests.support.accuracy import error_between
from tests.support.attention import SPELLINGS, Together

LENGTH = 300


def optimized(model, examples=None, **dims):
    return optimize(import_model(model, examples, ImportOptions(dims)), Limits(), DType.F32)


def skipping(program):
    """For each fused attention, whether positions hide some of its keys."""
    return [bool(Logits.of(region.attention).visible) for region in program.regions if region.attention]


def largest_own_buffer(program):
    buffers = (buffer for region in program.regions for buffer in region.parameters)
    return max((upper(b.size) for b in buffers if b.name not in program.signature.storages), default=0)


def test_pytorch_spellings_fuse_and_store_nothing_square():
    module = Together(SPELLINGS, LENGTH, 8).eval()
    program = optimized(module, module.inputs)

    assert dict(zip(SPELLINGS, skipping(program), strict=True)) == {n: s.skips for n, s in SPELLINGS.items()}
    assert largest_own_buffer(program) < 10 * LENGTH
    results = run(program, [x.numpy() for x in module.inputs])
    for name, result, answer in zip(SPELLINGS, results, module.answers(module.inputs), strict=True):
        assert error_between(result, answer) < 1e-5, name


@pytest.mark.parametrize(
    ("node", "extra", "skips"),
    [
        ("y = Attention<is_causal = 1>(q, k, v)", "", True),
        ("y = Attention<is_causal = 1, softcap = 5.0>(q, k, v)", "", True),
        ("y = Attention(q, k, v, m)", ", float[n, n] m", False),
        (
            "y, pk, pv = Attention<is_causal = 1>(q, k, v, , a, b)",
            ", float[1,2,p,8] a, float[1,2,p,8] b",
            True,
        ),
    ],
    ids=["causal", "capped", "added", "cached"],
)
def test_onnx_spellings_fuse_at_open_lengths(node, extra, skips):
    inputs = f"float[1,4,n,8] q, float[1,2,n,8] k, float[1,2,n,8] v{extra}"
    model = parse(f"({inputs}) => (y) {{ {node} }}", opset=23)
    program = optimized(model, n=(1, 1000), **({"p": (1, 1000)} if "pk" in node else {}))

    assert skipping(program) == [skips]
    assert largest_own_buffer(program) < 100_000
    arrays = [x / 3 for x in draw(model, n=7, p=5)]
    assert error_between(run(program, arrays)[0], onnx_runtime(model, arrays)[0]) < 1e-5


@pytest.mark.parametrize("mask", ["float16", "bool"])
def test_onnx_attention_in_halves_fuses_with_a_mask(mask):
    inputs = f"float16[1,2,9,8] q, float16[1,2,9,8] k, float16[1,2,9,8] v, {mask}[9,9] m"
    assert skipping(optimized(parse(f"({inputs}) => (y) {{ y = Attention(q, k, v, m) }}", opset=23))) == [
        False
    ]


def test_a_row_that_sees_no_key_still_averages_keys_hidden_by_the_lowest_number():
    class Strict(torch.nn.Module):
        def forward(self, q, k, v):
            mask = torch.full((9, 9), torch.finfo(q.dtype).min).triu()
            return (q @ k.mT + mask).softmax(-1) @ v

    inputs = tuple(torch.randn(3, 2, 9, 4, generator=torch.Generator().manual_seed(0)))
    program = optimized(Strict().eval(), inputs)

    assert skipping(program) == [False]
    np.testing.assert_allclose(run(program, [x.numpy() for x in inputs])[0], Strict()(*inputs), atol=1e-5)


def test_a_mask_that_is_scattered_stays_in_memory():
    def chosen_keys(q, k, v, ranks):
        mask = torch.full_like(ranks, -torch.inf).scatter(-1, ranks.topk(3).indices, 0.0)
        return (q @ k.mT + mask).softmax(-1) @ v

    inputs = (*normal(3, 2, 9, 4), normal(1, 9, 9))
    program = optimized(Function(chosen_keys).eval(), inputs)

    assert skipping(program) == [False]
    assert_gives(program, inputs, chosen_keys(*inputs))


@pytest.mark.parametrize(("kept", "fuses"), [(slice(1, None), True), (slice(-1), False)])
def test_a_logit_is_a_sink_only_if_its_weight_is_the_one_dropped(kept, fuses):
    def padded(q, k, v):
        return torch.nn.functional.pad(q @ k.mT, (1, 0), value=2.0).softmax(-1)[..., kept] @ v

    inputs = tuple(normal(3, 2, 9, 4))
    program = optimized(Function(padded).eval(), inputs)

    assert bool(skipping(program)) == fuses
    assert_gives(program, inputs, padded(*inputs))


def test_the_scores_are_the_product_whose_keys_the_queries_share():
    def relative(q, k, v, table):
        return (torch.einsum("hld,lrd->hlr", q, table) + q @ k.mT).softmax(-1) @ v

    inputs = (*normal(3, 2, 9, 4), normal(9, 9, 4))
    program = optimized(Function(relative).eval(), inputs)

    (attention,) = (region.attention for region in program.regions if region.attention)
    assert extents(heads_and_queries(attention)[1]) == (9,)
    assert_gives(program, inputs, relative(*inputs))


def test_a_bias_from_a_product_is_not_reported_as_attention_that_was_missed():
    def biased(q, k, v, gate):
        return ((v[0] @ gate).mT[:, None] + q @ k.mT).softmax(-1) @ v

    program = optimized(Function(biased).eval(), (*normal(3, 2, 9, 4), normal(4, 2)))

    assert skipping(program) == [False]
    assert [remark.message for remark in program.remarks if remark.kind == "missed"] == []


class Llama(torch.nn.Module):
    """It runs twice: on new tokens after a cache, and on a prompt with no cache."""

    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 20}
        config = AutoConfig.for_model("llama", num_attention_heads=4, num_key_value_heads=2, **sizes)
        self.model = AutoModel.from_config(config)

    def forward(self, tokens, keys, values):
        cache = DynamicCache()
        cache.update(keys, values, 0)
        cached = self.model(input_ids=tokens, past_key_values=cache)
        return cached.last_hidden_state, self.model(input_ids=tokens, use_cache=False).last_hidden_state


def test_llama_fuses_with_a_cache_and_without_at_open_lengths():
    def inputs(new, past):
        return torch.randint(20, (1, new)), torch.randn(1, 2, past, 8), torch.randn(1, 2, past, 8)

    torch.manual_seed(0)
    module, (new, past) = Llama().eval(), torch.export.dims("new", "past", min=2, max=1000)
    program = optimized(
        torch.export.export(module, inputs(5, 7), dynamic_shapes=[{1: new}, {2: past}, {2: past}])
    )

    assert skipping(program) == [True, True]
    assert largest_own_buffer(program) < 100_000
    given = inputs(3, 11)
    for result, answer in zip(run(program, [x.numpy() for x in given]), module(*given), strict=True):
        assert error_between(result, answer.detach()) < 1e-5
