import pytest

from doccc.errors import InputError
from doccc.trace.split import split
from tests.trace.synthetic import ANNOTATIONS, STACKS, Recorder, column, generation

each_recording = pytest.mark.parametrize(
    "without", [(), ANNOTATIONS, ANNOTATIONS + STACKS], ids=["annotated", "stacks", "operators"]
)


@each_recording
@pytest.mark.parametrize("requests", [[(12, 4)] * 3, [(9, 1)], [(9, 5), (20, 2), (7, 6)]])
def test_generation_splits_into_tokens_and_not_requests_or_layers(tmp_path, without, requests):
    summary = generation(requests).split(tmp_path, without)
    phases = [phase for _, steps in requests for phase in ["prefill"] + ["decode"] * steps]
    assert column(summary, "phase") == phases
    assert column(summary, "kernels") == [16 if phase == "prefill" else 15 for phase in phases]
    assert set(column(summary, "batch")) == {2}
    assert summary["kernels_outside"] == len(requests)


@each_recording
def test_calls_that_prepare_a_decode_belong_to_it(tmp_path, without):
    trace = Recorder()
    for _ in range(2):
        trace.operator("cumsum")
        for step in range(5):
            with trace.annotation("step"):
                if step:
                    trace.operator("cat")
                trace.language_model(2, 1 if step else 9)
                for name in ("argmax", "eq", "any"):
                    trace.operator(name, [2])
    assert column(trace.split(tmp_path, without), "kernels") == [18] * 10


@each_recording
@pytest.mark.parametrize("steps", [2, 3, 7])
def test_training_keeps_the_backward_thread_and_a_first_step_with_nothing_to_clear(tmp_path, without, steps):
    trace = Recorder()
    for step in range(steps):
        with trace.annotation(f"ProfilerStep#{step}"):
            trace.operator("zero_", [64, 64], launches=step > 0)
            with trace.annotation("forward"):
                trace.vision_model(8)
            trace.backward(20)
            with trace.annotation("Optimizer.step#SGD.step"):
                trace.operator("add_", [64, 64])
    summary = trace.split(tmp_path, without)
    assert column(summary, "kernels") == [35] + [36] * (steps - 1)
    assert column(summary, "batch") == [8] * steps
    assert column(summary, "phase") == [None] * steps


@each_recording
@pytest.mark.parametrize("layers", [2, 24])
@pytest.mark.parametrize("passes", [1, 2, 5])
@pytest.mark.parametrize("model", ["vision", "language"])
def test_layers_are_not_iterations(tmp_path, without, layers, passes, model):
    trace = Recorder()
    for _ in range(passes):
        with trace.annotation("step"):
            trace.vision_model(4, layers) if model == "vision" else trace.language_model(4, 9, layers)
    summary = trace.split(tmp_path, without)
    assert column(summary, "kernels") == [4 * layers + (2 if model == "vision" else 3)] * passes
    assert column(summary, "phase") == [None] * passes
    assert any("no repetition" in note for note in summary["notes"]) == (passes == 1 and bool(without))


def test_distinct_modules_under_one_wrapper_are_layers(tmp_path):
    trace = Recorder()
    trace.layers(6, 2, 9)
    assert trace.split(tmp_path)["method"] == "single-pass"


def bare_stack(passes, layer, pause=0, depth=4):
    """A model with no stem and no head, and `pause` microseconds of Python between its passes."""
    trace = Recorder()
    for _ in range(passes):
        with trace.frame("model.py(9): forward"):
            for number in range(depth):
                with trace.annotation(f"layer_{number}"), trace.frame("model.py(1): layer"):
                    layer(trace)
        trace.now += pause
    return trace


def block(trace):
    for name in ("layer_norm", "scaled_dot_product_attention", "linear"):
        trace.operator(name, [2, 9, 64], [64, 64])


def dense(trace, outputs=64):
    trace.operator("linear", [2, 64], [outputs, 64])
    trace.operator("relu", [2, outputs])


@pytest.mark.parametrize("without", [STACKS, ANNOTATIONS + STACKS], ids=["annotated", "operators"])
@pytest.mark.parametrize(("layer", "kernels"), [(block, 12), (dense, 8)])
@pytest.mark.parametrize("passes", [2, 6])
def test_pauses_group_identical_layers_into_passes(tmp_path, without, layer, kernels, passes):
    summary = bare_stack(passes, layer, pause=20).split(tmp_path, without)
    assert column(summary, "kernels") == [kernels] * passes
    assert "only the host's pauses" in summary["notes"][0]


def test_a_function_groups_identical_layers_that_are_no_modules(tmp_path):
    summary = bare_stack(3, dense).split(tmp_path, ANNOTATIONS)
    assert (summary["marker"], column(summary, "kernels")) == ("model.py(9): forward", [8] * 3)


def test_a_transformer_block_is_never_an_iteration(tmp_path):
    summary = bare_stack(1, block).split(tmp_path, ANNOTATIONS + STACKS)
    assert (summary["method"], column(summary, "kernels")) == ("single-pass", [12])


def test_repeats_that_may_be_layers_are_noted(tmp_path):
    summary = bare_stack(1, dense).split(tmp_path, ANNOTATIONS + STACKS)
    assert column(summary, "kernels") == [2] * 4
    assert "may be a model's identical layers" in summary["notes"][0]


def test_repeats_that_cannot_feed_each_other_are_iterations_whatever_the_pauses(tmp_path):
    summary = bare_stack(3, lambda trace: dense(trace, 10), pause=20).split(tmp_path, ANNOTATIONS + STACKS)
    assert (column(summary, "kernels"), summary["notes"]) == ([2] * 12, [])


@pytest.mark.parametrize("passes", [2, 5])
def test_a_last_layer_with_no_activation_marks_the_end_of_a_pass(tmp_path, passes):
    trace = Recorder()
    trace.operator("randn")
    for _ in range(passes):
        for _ in range(5):
            dense(trace)
        trace.operator("linear", [2, 64], [64, 64])
    assert column(trace.split(tmp_path), "kernels") == [11] * passes


@pytest.mark.parametrize("name", ["layer_{}", "forward", "whole"])
def test_annotations_of_parts_or_of_the_whole_do_not_mark_iterations(tmp_path, name):
    trace = Recorder()
    with trace.annotation("whole"):
        for _ in range(3):
            with trace.annotation("forward"), trace.module("Model_0"):
                trace.operator("conv2d", [2, 3, 8, 8], [4, 3, 3, 3])
                for layer in range(4):
                    with trace.annotation(f"layer_{layer}"):
                        trace.operator("linear", [2, 64], [64, 64], duration=500)
            trace.backward(8)
    kept = {name.format(layer) for layer in range(4)}
    trace.events = [e for e in trace.events if e.get("cat") not in ANNOTATIONS or e["name"] in kept]
    assert column(trace.split(tmp_path), "kernels") == [13] * 3


def test_annotations_of_any_name_mark_iterations_unless_ignored(tmp_path):
    trace = Recorder()
    for _ in range(3):
        with trace.annotation("pair"):
            trace.vision_model(2)
            trace.vision_model(2)
    assert column(trace.split(tmp_path), "kernels") == [28] * 3
    ignoring = split(tmp_path / "trace.json", tmp_path / "out", use_annotations=False)
    assert column(ignoring, "kernels") == [14] * 6


def test_a_repeated_call_marks_iterations_whose_insides_differ(tmp_path):
    trace = Recorder()
    for step in range(6):
        with trace.frame("scheduler.py(9): run_batch"):
            if step in (0, 4):
                trace.launch("embedding", "prefill_attention", "gemm", "argmax", api="hipGraphLaunch")
            else:
                trace.launch("embedding", "paged_attention", "gemm", api="hipGraphLaunch")
                trace.launch("argmax", api="hipLaunchKernel")
    summary = trace.split(tmp_path)
    assert (summary["method"], summary["marker"]) == ("repeated-call", "scheduler.py(9): run_batch")
    assert column(summary, "phase") == ["prefill", "decode", "decode", "decode", "prefill", "decode"]


@pytest.mark.parametrize("without", [(), ("cuda_runtime",)], ids=["launches", "kernels"])
def test_graph_replays_are_iterations(tmp_path, without):
    trace = Recorder()
    for _ in range(4):
        trace.launch("conv", *["gemm", "relu"] * 5, "softmax", api="cudaGraphLaunch")
    assert column(trace.split(tmp_path, without), "kernels") == [12] * 4


def test_an_occasional_log_line_does_not_group_iterations(tmp_path):
    trace = Recorder()
    for step in range(12):
        trace.vision_model(2)
        if step % 4 == 3:
            trace.operator("mean", [2, 10])
    summary = trace.split(tmp_path)
    assert (column(summary, "kernels"), summary["kernels_outside"]) == ([14] * 12, 3)


def test_a_trace_with_no_repetition_says_so(tmp_path):
    trace = Recorder()
    for name in ("sin", "cos", "exp", "sum"):
        trace.operator(name, [4])
    with pytest.raises(InputError, match="no repetition"):
        trace.split(tmp_path)


@pytest.mark.parametrize("decodes", [[6], [4, 7], [20, 20]])
def test_an_eager_prefill_and_replayed_decodes_share_only_their_sampling(tmp_path, decodes):
    trace = Recorder()
    for steps in decodes:
        for step in range(1 + steps):
            if step:
                trace.operator("copy_", [2, 1])
                trace.launch("indexSelect", *["paged_attention", "gemm"] * 3, api="cudaGraphLaunch")
            else:
                trace.language_model(2, 9)
            trace.operator("div", [2, 1000])
            trace.operator("argmax", [2, 1000])
    summary = trace.split(tmp_path, STACKS)
    phases = [phase for steps in decodes for phase in ["prefill"] + ["decode"] * steps]
    assert column(summary, "phase") == phases
    assert column(summary, "kernels") == [17 if phase == "prefill" else 10 for phase in phases]
