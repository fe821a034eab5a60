import json

import pytest

from doccc.errors import InputError
from doccc.trace.split import split
from tests.trace.synthetic import ANNOTATIONS, Recorder, column, generation


def events_of(path, category):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == category]


def correlations(path, category="kernel"):
    return sorted(event["args"]["correlation"] for event in events_of(path, category))


@pytest.mark.parametrize("without", [(), ANNOTATIONS])
def test_each_kernel_is_written_once_beside_its_launch(tmp_path, without):
    trace = generation()
    trace.kernel("launched_before_the_recording", correlation=10**6)
    summary = trace.split(tmp_path, without)
    out = tmp_path / "out"
    assert json.loads((out / "summary.json").read_text()) == summary

    written = []
    for iteration in summary["iterations"]:
        path = out / iteration["file"]
        kernels = events_of(path, "kernel")
        assert (len(kernels), sum(k["dur"] for k in kernels)) == (
            iteration["kernels"],
            iteration["device_us"],
        )
        arrows = sorted(arrow["id"] for arrow in events_of(path, "ac2g"))
        assert correlations(path) == correlations(path, "cuda_runtime") == arrows
        written += kernels
    outside = ("randint_kernel", "launched_before_the_recording")
    assert written == [k for k in events_of(tmp_path / "trace.json", "kernel") if k["name"] not in outside]
    assert summary["kernels_outside"] == 4

    assert len(correlations(out / "prefill.json")) == 3 * 16
    assert len(correlations(out / "decode.json")) == 12 * 15
    assert events_of(out / "steady.json", "kernel") == written


def test_an_iteration_keeps_the_header_the_metadata_and_its_callers(tmp_path):
    generation().split(tmp_path)
    path = tmp_path / "out" / "iteration_002.json"
    trace = json.loads(path.read_text())
    assert (trace["schemaVersion"], trace["displayTimeUnit"]) == (1, "ms")
    assert trace["traceEvents"][0]["name"] == "process_name"
    [step] = events_of(path, "user_annotation")
    [caller] = [frame for frame in events_of(path, "python_function") if "generate" in frame["name"]]
    assert (caller["ts"], caller["dur"]) == (step["ts"], step["dur"])


def test_a_kernel_whose_launch_was_dropped_follows_its_operator(tmp_path):
    trace = Recorder()
    for step in range(1, 3):
        with trace.annotation("step"):
            trace.operator("relu", [4])
            with trace.call("cpu_op", "aten::mm", **{"External id": step}):
                trace.kernel("gemm", correlation=1000 + step)
                trace.events[-2]["args"]["External id"] = step
    assert column(trace.split(tmp_path), "kernels") == [2, 2]


def test_kernels_with_no_launches_at_all_go_by_their_own_time(tmp_path):
    trace = Recorder()
    for regions in (3, 3, 2):
        with trace.annotation("iteration"):
            for region in range(regions):
                with trace.call("kernel", f"region {region}"):
                    pass
    assert column(trace.split(tmp_path), "kernels") == [3, 3, 2]


@pytest.mark.parametrize(
    "names",
    [
        ["prefill", "decode_step_1", "decode_step_2"],
        ["step[EXTEND bs=1 toks=9]", "step[DECODE bs=1]", "step[DECODE bs=2]"],
        ["execute_context_1(9)_generation_3(3)", *["execute_context_0(0)_generation_4(4)"] * 2],
    ],
)
def test_annotations_name_the_phases(tmp_path, names):
    trace = Recorder()
    for name in names:
        with trace.annotation(name):
            trace.launch("first", "second", api="cudaGraphLaunch")
    assert column(trace.split(tmp_path), "phase") == ["prefill", "decode", "decode"]


def test_memory_operations_and_biases_do_not_decide_the_batch(tmp_path):
    trace = Recorder()
    with trace.annotation("step"):
        for name in ("copy_", "slice", "_to_copy", "view", "empty_like") * 2:
            trace.operator(name, [512])
        trace.operator("addmm", [64], [6, 32], [32, 64])
    assert column(trace.split(tmp_path), "batch") == [6]


def test_a_second_split_replaces_the_first_and_nothing_else(tmp_path):
    generation().split(tmp_path)
    (tmp_path / "out" / "notes.txt").write_text("mine")
    generation([(5, 1)]).split(tmp_path)
    stems = "decode iteration_000 iteration_001 notes prefill steady summary"
    assert sorted(path.stem for path in (tmp_path / "out").iterdir()) == stems.split()


def test_files_that_no_split_wrote_are_never_replaced(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "summary.json").write_text('{"mine": 1}')
    with pytest.raises(InputError, match="not from an earlier split"):
        generation().split(tmp_path)
    assert (tmp_path / "out" / "summary.json").read_text() == '{"mine": 1}'


def test_a_split_never_replaces_its_own_input(tmp_path):
    generation().split(tmp_path)
    with pytest.raises(InputError, match="the trace itself"):
        split(tmp_path / "out" / "steady.json", tmp_path / "out")


def test_merged_processes_are_refused(tmp_path):
    trace = generation()
    trace.events += [event | {"pid": 2} for event in trace.events if event["pid"] == 1]
    with pytest.raises(InputError, match="2 processes"):
        trace.split(tmp_path)


def test_decoding_an_image_is_not_a_phase(tmp_path):
    trace = Recorder()
    for _ in range(2):
        with trace.annotation("step"):
            with trace.annotation("decode images"):
                trace.operator("div", [2, 3, 32, 32])
            trace.vision_model(2)
    assert column(trace.split(tmp_path), "phase") == [None, None]
