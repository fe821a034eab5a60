"""Each kind of architecture gives transformers' logits, however its tokens are divided among calls."""

import itertools

import numpy as np
import pytest
import torch

from doccc.errors import InputError
from doccc.ir.kinds import is_window
from doccc.options import Options
from doccc.tuner.request import request_for
from doccc.tuner.workload import workload_of
from models.zoo.generators import VOCABULARY, prompt_for, seeded
from tests.language.support import Interpreted
from tests.support.planning import canonical

CONTEXT = 20
DYNAMIC_ROTATION = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
TOKENS = torch.randint(VOCABULARY, (1, CONTEXT), generator=torch.Generator().manual_seed(0))


def assert_decodes(functions, expected, tolerance=1e-4):
    for start, end in itertools.pairwise([0, 1, 9, 10, CONTEXT]):
        (logits,) = functions("decode", TOKENS[:, start:end])
        np.testing.assert_allclose(logits, expected[:, end - 1], atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma2", {}),
        ("phi", {"num_hidden_layers": 1, "rope_parameters": DYNAMIC_ROTATION}),
    ],
)
def test_a_causal_model(kind, changes):
    model = seeded(kind, **changes)
    expected = model(TOKENS).logits
    before = model.train().config._attn_implementation
    assert_decodes(Interpreted(model, CONTEXT), expected)
    assert (model.training, model.config._attn_implementation) == (True, before)


def test_a_long_rotation_bounds_the_context():
    factors = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    model = seeded(
        "phi3", num_hidden_layers=1, original_max_position_embeddings=CONTEXT, rope_parameters=factors
    )
    expected = model(TOKENS).logits
    model(TOKENS.repeat(1, 2))  # which leaves the long factors in the model
    functions = Interpreted(model, None)
    assert functions.record.context == CONTEXT
    assert_decodes(functions, expected)
    with pytest.raises(InputError, match="give --context 20 or less"):
        Interpreted(model, CONTEXT + 1)


def test_a_product_with_a_latent_cache_takes_only_its_filled_part():
    model = seeded("deepseek_v3", num_hidden_layers=1)
    functions = Interpreted(model, CONTEXT)
    program = functions.programs["decode"] = canonical(functions.programs["decode"], Options())
    assert not [remark for remark in program.remarks if "resampling" in remark.message]
    assert_decodes(functions, model(TOKENS).logits)


def test_experts_that_the_model_loops_over():
    model = seeded("mixtral", num_hidden_layers=1)
    model.set_experts_implementation("eager")
    assert_decodes(Interpreted(model, CONTEXT), model(TOKENS).logits)
    assert model.config._experts_implementation == "eager"


def test_quantized_weights_bring_a_cache_of_halves():
    """The front end leaves the weights themselves to the passes."""
    model = seeded("gpt2", n_layer=1)
    functions = Interpreted(model, CONTEXT, weights="int8")
    assert {array.dtype for array in functions.state.values()} == {np.dtype(np.float16)}
    assert_decodes(functions, model(TOKENS).logits, tolerance=1e-2)


def test_a_cache_has_room_for_its_context_and_its_attention_can_be_tuned():
    functions = Interpreted(seeded("llama", num_hidden_layers=1, num_key_value_heads=4), 64)
    assert {array.shape for array in functions.state.values()} == {(1, 4, 64, 16)}
    program = canonical(functions.programs["decode"], Options())
    assert not any(is_window(nest.value) for nest in program.nests if nest.sums_products)
    workloads = map(workload_of, request_for(program, "cpu", []).regions)
    assert [workload.refusal for workload in workloads if workload.region.attention] == [None]


def test_each_source_starts_the_decoder_anew():
    model = seeded("t5", num_layers=1, num_decoder_layers=2)
    functions = Interpreted(model, CONTEXT)
    for length in (CONTEXT, 1):
        source = prompt_for(model, length)
        functions("encode", source)
        assert_decodes(functions, model(source, decoder_input_ids=TOKENS).logits)


@pytest.mark.parametrize(
    ("kind", "context", "complaint"),
    [
        ("gpt2", 65, "has 64 positions"),
        ("mamba", 8, "keeps more than keys and values"),
        ("openai-gpt", 8, "does not use a cache"),
    ],
)
def test_what_would_be_wrong_is_refused(kind, context, complaint):
    with pytest.raises(InputError, match=complaint):
        Interpreted(seeded(kind), context)
