"""With named dimensions, a library runs at each size what a static build would."""

import subprocess
import tomllib

import doccc
from doccc.backend_cuda.constants import INCLUDE
from doccc.backend_cuda.emit.kernel import emit_kernel
from doccc.codegen.launches import launches_of
from doccc.codegen.toolchain import INCLUDE as COMMON_INCLUDE
from doccc.directives.writing import schedule_text
from doccc.ir.buckets import name_of
from tests.directives.support import drawn, error_of, named_model, planned
from tests.support.ranges import RANGES, running, wide


def test_where_a_product_is_a_power_of_two_the_schedule_is_the_static_one():
    ranged = planned(wide(), target="cuda", precision="fp16", dims=RANGES)

    assert {name_of(m) for variant in ranged.variants[1] for m, _, _ in variant.sizes} == {"batch * length"}
    for batch, length in [(1, 16), (1, 128), (8, 64), (2, 512), (32, 512)]:
        (static,) = planned(wide(batch, length), target="cuda", precision="fp16").variants[1]
        assert [v.schedule for v in running(ranged, batch=batch, length=length)[1]] == [static.schedule]


def attending():
    return named_model(
        "(float[batch, length, 32] x) => (y)",
        "q = MatMul(x, w) k = Transpose<perm=[0, 2, 1]>(q) s = MatMul(q, k) p = Softmax(s) y = MatMul(p, q)",
        w=drawn((32, 32)) / 16,
    )


def test_a_directive_that_gives_warps_means_warps_of_queries():
    def shares_keys(**parameters):
        entry = {"match": "y", "recipe": "attention", "parameters": parameters}
        plan = planned(attending(), entry, target="cuda", dims={"batch": (1, 1), "length": (70, 70)})
        return plan.variants[-1][0].schedule.shares_keys

    assert shares_keys(stages=2)
    assert not shares_keys(warps=4)
    assert shares_keys(warps=4, shares_keys=True)


def test_one_variant_runs_at_any_size_and_a_written_schedule_gives_the_same(cuda_device):
    model, options = attending(), {"target": "cuda", "precision": "fp16"}
    dims = {"batch": (1, 200), "length": (1, 70)}
    library = doccc.compile(model, arch="sm_90a", dims=dims, **options)
    entries = tomllib.loads(schedule_text({"main": library.report}))["region"]
    default, directed = (planned(model, *own, dims=dims, **options) for own in ((), entries))

    assert len(default.variants[-1]) > 1
    for batch in (1, 2, 3, 64, 65, 200):
        for length in range(1, 71):
            first, second = (running(plan, batch=batch, length=length) for plan in (default, directed))
            assert [v.schedule for (v,) in first] == [v.schedule for (v,) in second]
    assert {each.kernel for each in launches_of(default)} == {each.kernel for each in launches_of(directed)}
    for shape in [(1, 1, 32), (3, 33, 32), (2, 70, 32)]:
        assert error_of(library(drawn(shape)), model, drawn(shape)) < 2e-3
    assert len(library._time_regions(drawn((3, 33, 32)), repeats=1)) == len(default.variants)


def test_an_entry_may_name_a_product_with_a_fixed_dimension_in_it():
    entry = {"match": "y", "dims": {"length * batch": [1, 100]}, "recipe": "warp"}
    plan = planned(wide(), entry, target="cuda", precision="fp16", dims=RANGES | {"batch": (4, 4)})
    variants = [(v.sizes[0][1:], v.schedule.recipe) for v in plan.variants[1]]

    assert variants == [((4, 100), "warp"), ((101, 2048), "warpgroup")]


DIVIDING = """
#include <initializer_list>

#include "doccc/divisor.h"

bool divides(int64_t b) {
  const int64_t most = INT32_MAX, last = most / b * b;
  for (int64_t a : {int64_t(0), b - 1, b, last / 2, last - 1, last, most}) {
    const doccc::Divisor divisor = doccc::divisor_of(b);
    if (doccc::quotient(int(a), divisor) != a / b || doccc::remainder(int(a), divisor) != a % b) return false;
  }
  return true;
}

int main() {
  for (int64_t b = 1; b <= INT32_MAX; b += 1 + b / 20000) {
    if (!divides(b)) return 1;
  }
  for (int64_t power = 2; power < INT32_MAX; power *= 2) {
    if (!divides(power - 1) || !divides(power) || !divides(power + 1)) return 2;
  }
  return divides(INT32_MAX) ? 0 : 3;
}
"""


def test_division_by_a_reciprocal_is_exact(tmp_path):
    (tmp_path / "main.cc").write_text(DIVIDING)
    includes = (f"-I{INCLUDE}", f"-I{COMMON_INCLUDE}")
    subprocess.run(["g++", "-std=c++17", *includes, "main.cc", "-o", "main"], cwd=tmp_path, check=True)

    assert subprocess.run([tmp_path / "main"], check=False).returncode == 0


def test_attention_over_open_lengths_divides_in_32_bits_and_before_its_wait():
    model = named_model(
        "(float16[8, n, 64] q, float16[8, m, 64] k, float16[8, m, 64] v) => (y)",
        "keys = Transpose<perm=[0, 2, 1]>(k) s = MatMul(q, keys) p = Softmax(s) y = MatMul(p, v)",
    )
    tile = {
        "warps": 1,
        "slabs": 1,
        "keys": 64,
        "stages": 3,
        "splits": 64,
        "warpgroups": False,
        "producer": False,
    }
    entry = {"match": "y", "recipe": "attention", "parameters": tile}
    launch, _ = launches_of(planned(model, entry, target="cuda", dims={"n": (1, 8192), "m": (1, 8192)}))
    before, _, after = emit_kernel(launch.kernel).source.partition("wait_for_inputs")

    assert launch.kernel.index_type == "int"
    assert "quotient(block, divisor" in before
    assert "divisor" not in after
