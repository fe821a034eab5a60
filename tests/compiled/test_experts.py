"""Grouped products, and the mixtures of experts that are made of them."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import doccc
from doccc.backend_cpu.backend import RECIPES as CPU_RECIPES
from doccc.backend_cpu.chip import CHIPS
from doccc.backend_cuda.chip import chip_named
from doccc.backend_cuda.recipes import RECIPES as CUDA_RECIPES
from doccc.ir import interpreter
from doccc.ir.program import LoopKind
from doccc.ir.types import DType
from doccc.passes.pipeline import optimize
from doccc.passes.precision import weights_of
from doccc.schedule.architecture import Architecture
from doccc.schedule.scheduler import apply_choices
from doccc.schedule.selection import Choice
from tests.frontend.support import imported
from tests.frontend.torch_support import Function, assert_matches_eager, normal
from tests.passes.models import Limits
from tests.support.programs import program_of

EXPERTS, DEPTH, COLUMNS = 6, 256, 40


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(normal(EXPERTS, COLUMNS, DEPTH) / 16)

    def forward(self, x, ends):
        return torch.nn.functional.grouped_mm(x, self.weights.mT, offs=ends).relu()


def ends_of(*counts):
    return torch.tensor(counts).cumsum(0).int()


def error_of(result, expected):
    expected = expected.detach().float().numpy()
    return np.linalg.norm(torch.as_tensor(result).float().numpy() - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "shapes",
    [((12, 8), (3, 8, 4)), ((3, 4, 8), (8, 12)), ((4, 12), (12, 8)), ((3, 4, 8), (3, 8, 4))],
    ids=str,
)
def test_each_form_of_a_grouped_product_matches_pytorch(shapes):
    a, b = (normal(*shape) for shape in shapes)
    ends = None if a.dim() == b.dim() == 3 else ends_of(4, 0, 8)
    assert_matches_eager(lambda a, b: torch.nn.functional.grouped_mm(a, b, offs=ends), a, b)


@pytest.mark.parametrize(
    ("dtype", "weights", "tolerance"),
    [(torch.float32, None, 1e-6), (torch.bfloat16, None, 4e-3), (torch.float32, "int4", 0.12)],
    ids=["float32", "bfloat16", "int4"],
)
def test_groups_of_any_size_meet_their_own_weights(target, dtype, weights, tolerance):
    module, rows = Experts().to(dtype), torch.export.Dim("rows", min=1, max=40)
    examples = (normal(8, DEPTH).to(dtype), ends_of(8, 0, 0, 0, 0, 0))
    model = doccc.compile(module, examples, target=target, weights=weights, dynamic_shapes=({0: rows}, None))
    (product,) = (region for region in model.report["regions"] if region["kind"] == "contraction")
    assert {variant["recipe"] for variant in product["variants"]} == {"grouped"}
    assert product["weights"] == (weights or {torch.float32: "fp32", torch.bfloat16: "bf16"}[dtype])

    for counts in [(0, 0, 0, 1, 0, 0), (0, 1, 0, 0, 0, 1), (3, 0, 19, 1, 0, 14)]:
        x, ends = normal(sum(counts), DEPTH).to(dtype), ends_of(*counts)
        assert error_of(model(x, ends), module(x, ends)) < tolerance
    assert not torch.as_tensor(model(x, ends_of(1, 1, 0, 0, 0, 0)))[2:].any()


def test_hoppers_warpgroups_multiply_tall_tiles(cuda_device):
    module, x = Experts().half(), normal(700, DEPTH).half()
    model = doccc.compile(module, (x, ends_of(700, 0, 0, 0, 0, 0)), target="cuda", arch="sm_90a")
    ends = ends_of(300, 0, 1, 150, 9, 240)

    assert "with wgmma" in str(model.report)
    assert "multiplies its experts without TMA" in str(model.report)
    assert error_of(model(x, ends), module.float()(x.float(), ends)) < 5e-4


CHOSEN_WEIGHTS = """
    x = input("x", f32[2816])
    choices = input("choices", i64[11])
    w = constant(f32[61440])
    y = output("y", f32[440])
    with region():
        sums = local(f32[11, 40])
        for i, j, k in grid(11, 40, 256):
            weight = gather(w[j * 256 + k], choices[i], dimension=0, step=10240, limit=6)
            sums[i, j] = sum(x[i * 256 + k] * weight, over=[k])
        for i, j in grid(11, 40):
            y[i * 40 + j] = sums[i, j]
"""


@pytest.mark.parametrize("rows", [1, 4, 16])
@pytest.mark.parametrize(
    "arch",
    [Architecture("cpu", CHIPS[0], CPU_RECIPES), Architecture("cuda", chip_named("sm_90a"), CUDA_RECIPES)],
    ids=["cpu", "cuda"],
)
def test_a_tile_multiplies_only_the_chosen_matrices_in_any_order_of_rows(arch, rows):
    program = program_of(CHOSEN_WEIGHTS)
    (recipe,) = (recipe for recipe in arch.recipes if recipe.recipe == "grouped")
    plan = apply_choices(
        program, arch, lambda _, region: [Choice((), recipe.of(rows, recipe.match(region, arch.chip)), "")]
    )
    multiplied, steps_of = [], interpreter.Machine._steps

    def watched(machine, loop):
        steps = steps_of(machine, loop)
        multiplied.extend(steps if loop.kind is LoopKind.CHOSEN else ())
        return steps

    inputs = [normal(2816).numpy(), np.array([4, 4, 1, 4, 1, 1, 1, 5, 5, 4, 4])]
    with mock.patch.object(interpreter.Machine, "_steps", watched):
        (result,) = interpreter.run(plan.program, inputs)
    np.testing.assert_allclose(result, interpreter.run(program, inputs)[0], atol=1e-4)
    assert set(multiplied) == {1, 4, 5}
    assert rows < 16 or multiplied == [1, 4, 5] * multiplied.count(1)


def test_a_choice_past_the_stack_is_an_error():
    stack = normal(EXPERTS, DEPTH, COLUMNS)
    module, x = Function(lambda x, choices: torch.bmm(x[:, None], stack[choices])), normal(3, DEPTH)
    model = doccc.compile(module, (x, torch.tensor([0, 1, 2])))
    assert error_of(model(x, torch.tensor([5, 0, -1])), module(x, torch.tensor([5, 0, -1]))) < 1e-6
    with pytest.raises(doccc.InputError, match="out of range"):
        model(x, torch.tensor([0, EXPERTS, 2]))


def test_weights_are_quantized_for_the_experts_but_not_for_their_router():
    router, stack = normal(DEPTH, 16), normal(16, DEPTH, COLUMNS)
    module = Function(lambda x: torch.bmm(x[:, None], stack[(x @ router).topk(1).indices[:, 0]]))
    program = optimize(imported(module, (normal(3, DEPTH),)), Limits(), None, weights="int8")
    assert [weights_of(region) for region in program.regions if region.contraction] == ["fp32", "int8"]


SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_oss", {"num_local_experts": 4}),  # biases, and gates that are interleaved
        (
            "glm4_moe",
            {"n_routed_experts": 4, "moe_intermediate_size": 16, "n_group": 2, "first_k_dense_replace": 0},
        ),
    ],
)
def test_transformers_mixtures_of_experts_match_eager(kind, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **options, initializer_range=0.2)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    assert_matches_eager(lambda ids: model(ids, use_cache=False).logits, torch.randint(64, (1, 7)))


def test_a_routers_scores_are_not_rounded_on_their_way_to_the_sort():
    router = normal(DEPTH, 8)
    module = Function(lambda x: (x @ router).softmax(-1).topk(2).indices)
    program = optimize(imported(module, (normal(30, DEPTH),)), Limits(), DType.F16)

    assert any(nest.multiply is DType.F16 for nest in program.nests)
    assert not any(nest.buffer.dtype is DType.F16 for nest in program.nests)
