"""What directives select and change, and the file that `explain` writes."""

import tomllib
from collections import OrderedDict

import onnx
import pytest

import doccc
from doccc.directives.entries import Entry
from doccc.directives.matching import Directives
from doccc.directives.reading import read_directives
from doccc.directives.writing import schedule_text
from doccc.ir.expr import Space
from doccc.ir.interpreter import run
from doccc.ir.types import DType
from doccc.ir.verifier import verify
from doccc.report.appendix import read_appendix
from doccc.runtime.metadata import read_metadata
from tests.directives.support import directed, drawn, error_of, layers, named_model, planned
from tests.support.commands import cli


def schedules(plan):
    return [variants[0].schedule for variants in plan.variants]


def test_later_entries_win_key_by_key_and_other_regions_keep_their_defaults():
    entries = (
        {"match": "s*", "parameters": {"rows": 3, "depth": 8}},
        {"match": "norm", "parameters": {"rows": 5}},
        {"match": "*", "arch": "sm_80", "recipe": "warp"},
    )
    plan = planned(layers(), *entries)
    first, second, third = schedules(plan)

    assert [(first.rows, first.depth), (second.rows, second.depth)] == [(3, 8), (5, 8)]
    assert third == schedules(planned(layers()))[2]
    assert [variant.source for (variant,) in plan.variants] == ["directive", "directive", "default"]


def test_a_pytorch_models_nodes_are_matched_by_their_modules_too():
    import torch

    layer = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
    module = torch.nn.Sequential(OrderedDict(stem=torch.nn.Linear(8, 8), bend=torch.nn.Tanh(), layer4=layer))
    plan = planned(
        torch.export.export(module, (torch.ones(3, 8),)), {"match": "*layer4*", "recipe": "blocks"}
    )

    assert [variant.source for (variant,) in plan.variants] == ["default", "directive"]


def test_an_exported_onnx_models_nodes_are_matched_by_their_modules_too():
    model = layers()
    model.graph.node[2].metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', 'a', 'a.layer4', 'mm']"
    )
    plan = planned(model, {"match": "/a.layer4/*", "recipe": "blocks"})

    assert [variant.source for (variant,) in plan.variants] == ["default", "directive", "default"]


def test_another_recipe_drops_the_parameters_before_it():
    entries = (
        {"match": "y", "recipe": "panels", "parameters": {"rows": 3}},
        {"match": "y", "recipe": "blocks"},
    )

    assert schedules(planned(layers(), *entries))[2].recipe == "blocks"


@pytest.mark.parametrize(
    ("target", "keys", "cause"),
    [
        ("cpu", {"recipe": "panel"}, "unknown recipe 'panel'; did you mean 'panels'"),
        ("cpu", {"recipe": "winograd"}, "region 1 .'second'. on x86-64-v4: recipe 'winograd': it needs a"),
        ("cpu", {"parameters": {"row": 1}}, "unknown parameter 'row'; did you mean 'rows'"),
        ("cpu", {"parameters": {"rows_outer": 1}}, "rows_outer must be true or false, not an integer"),
        ("cpu", {"parameters": {"block_vectors": 1, "panels": 2}}, "whole rows, so panels must be 4"),
        ("cpu", {"precision": "tf32"}, "CPUs have no tf32"),
        ("cpu", {"dims": {"bacth": 1}}, "unknown dimension 'bacth'; did you mean 'batch'"),
        ("cpu", {"dims": {"batch": 2}, "fuse": False}, "fuse holds for all of a library's"),
        ("cuda", {"parameters": {"stages": 1, "split": 1}}, "stages must be from 2 to 12, not 1"),
        ("cuda", {"recipe": "warp", "parameters": {"stages": 12, "depth": 32, "warps": 16}}, "shared memory"),
        ("cuda", {"recipe": "warpgroup", "max_registers": {"cuda": 32}}, "too many .* in 32 registers"),
        ("cuda", {"precision": "fp32", "parameters": {"quick": True}}, "quick must be false"),
    ],
    ids=str,
)
def test_an_illegal_schedule_names_its_entry_and_the_cause(target, keys, cause):
    entries = {"match": "*"}, {"match": "norm", **keys}, {"match": "*", "max_registers": {"metal": 32}}
    precision = "tf32" if target == "cuda" else None

    with pytest.raises(doccc.InputError, match=f"entry 2 .match = 'norm'.: .*{cause}"):
        planned(layers("batch"), *entries, target=target, precision=precision, dims={"batch": (1, 8)})


SCALED = named_model(
    "(float[6, 16] x) => (float[6, 16] y)",
    "product = MatMul(x, w) scaled = Mul(product, s) bent = Relu(scaled) turned = Tanh(bent) y = Exp(turned)",
    w=(16, 16),
    s=(16,),
)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([], ["bent product scaled turned y"]),
        ([("product", False)], ["product", "bent scaled turned y"]),
        ([("bent", False)], ["product scaled", "bent", "turned y"]),
        ([("*", False)], ["product", "scaled", "bent", "turned", "y"]),
        ([("*", False), ("[ty]*", True)], ["product", "scaled", "bent", "turned y"]),
    ],
    ids=str,
)
def test_nodes_are_kept_apart_from_fusion_and_from_algebra(entries, expected):
    program = planned(SCALED, *({"match": match, "fuse": fuse} for match, fuse in entries), scheduled=False)

    assert [" ".join(sorted(names)) for names in program.node_names] == expected
    assert error_of(run(program, [drawn((6, 16))]), SCALED, drawn((6, 16))) < 1e-5


def test_a_softmax_that_is_kept_apart_is_not_streamed_as_attention():
    nodes = "scores = MatMul(x, a) weights = Softmax(scores) y = MatMul(weights, b)"
    model = named_model("(float[6, 16] x) => (float[6, 16] y)", nodes, a=(16, 32), b=(32, 16))
    together, apart = (
        planned(model, {"match": "weights", "fuse": f}, scheduled=False) for f in (True, False)
    )

    assert len(together.regions) == 1
    assert apart.node_names == [["scores"], ["weights"], ["y"]]


@pytest.mark.parametrize(
    ("whole", "entry", "multiplies", "stored"),
    [
        (
            "fp16",
            {"match": "third", "precision": "fp32"},
            [DType.F16, DType.F16, None],
            ["f16", "f32", "f32"],
        ),
        (
            "fp32",
            {"match": "s*", "precision": "bf16"},
            [DType.BF16, DType.BF16, None],
            ["bf16", "f32", "f32"],
        ),
    ],
)
def test_a_region_gets_its_own_precision_and_no_narrower_operands(whole, entry, multiplies, stored):
    regions = planned(layers(), entry, precision=whole, scheduled=False).regions

    assert [region.nests[0].multiply for region in regions] == multiplies
    assert [str(b.dtype) for region in regions for b in region.outputs if b.space is Space.GLOBAL] == stored


@pytest.mark.parametrize(("target", "recipe"), [("cpu", "blocks"), ("cuda", "rows")])
def test_a_range_of_sizes_gets_a_variant_of_its_own(cuda_device, target, recipe):
    model, entry = layers("batch"), {"match": "norm", "dims": {"batch": [3, 4]}, "recipe": recipe}
    options = {"target": target, "precision": "fp32", "dims": {"batch": (1, 8)}}
    library = doccc.compile(model, schedule=directed(entry), **options)
    variants = library.report["regions"][1]["variants"]

    verify(planned(model, entry, **options).program)
    assert [(v["dims"]["batch"], v["recipe"] == recipe, v["source"]) for v in variants] == [
        ([1, 2], False, "default"),
        ([3, 4], True, "directive"),
        ([5, 8], False, "default"),
    ]
    for batch in (2, 3, 4, 5):
        x = drawn((batch, 5, 32), batch)
        assert error_of(library(x), model, x) < 1e-5


def test_only_directives_that_can_have_no_effect_give_warnings():
    entries = read_directives(
        directed(
            {"match": "a", "max_registers": {"cuda": 64, "metal": 32}},
            {"match": "b", "max_registers": {"metal": 48}},
            {"match": "c"},
            {"match": "a", "arch": "sm_90"},
        )
    )
    directives = Directives(entries, "cpu", ["x86-64-v3"])
    matching = directives.matching([["a"], ["b"]])
    metal, arch, nothing = directives.warnings(matching)

    assert "metal has no control of registers" in metal
    assert "arch 'sm_90' are not used" in arch
    assert "entry 3 (match = 'c') matches nothing" in nothing


def test_written_entries_select_one_region_each_whatever_the_nodes_are_called():
    nodes = [["a[0]"], ["a0", "*"], ["twice"], ["twice"], [], ['"q"\\\n\x7f😀'], ["twice", "?"]]
    variant = {"arch": "sm_80", "dims": {}, "recipe": "rows"}
    regions = [
        {"id": n, "kind": "map", "nodes": names, "variants": [{**variant, "parameters": {"rows": n}}]}
        for n, names in enumerate(nodes)
    ]
    entries = read_directives(tomllib.loads(schedule_text({"main": {"regions": regions}})))
    selections = Directives(entries, "cuda", ["sm_80"]).selections(nodes)

    assert [[entry.parameters["rows"] for entry in own] for own in selections] == [[n] for n in range(7)]
    assert Entry(1, "", "a[0]").matches("a[0]")


FIRST_FILE = """
[[region]]
match = "squashed"
fuse = false
[[region]]
match = "third"
precision = "bf16"
stream = { axis = 1, chunks = 2 }
[[region]]
match = "norm"
dims = { batch = [1, 2] }
max_registers = { cuda = 48 }
[[region]]
match = "absent"
"""


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_schedule_that_explain_writes_gives_the_same_kernels(cuda_device, tmp_path, target):
    onnx.save(layers("batch"), tmp_path / "model.onnx")
    (tmp_path / "first.toml").write_text(FIRST_FILE)
    library = tmp_path / "model.so"

    def kernels(schedule):
        options = ("--target", target, "--dim", "batch=1..4", "--schedule", tmp_path / schedule)
        result = cli("compile", tmp_path / "model.onnx", "-o", library, *options)
        assert result.status == 0
        return read_appendix(read_metadata(library)).kernels, result.err

    built, warnings = kernels("first.toml")
    assert "warning: entry 4 (match = 'absent') matches nothing" in warnings
    assert kernels("first.toml") == (built, warnings)  # from the cache
    assert cli("explain", library, "--schedule", tmp_path / "second.toml").status == 0
    assert kernels("second.toml") == (built, "")
    variants = (v for region in read_metadata(library).report()["regions"] for v in region["variants"])
    assert {variant["source"] for variant in variants} == {"directive"}
