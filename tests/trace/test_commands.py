from typer.testing import CliRunner

from doccc.cli.trace import app
from tests.trace.synthetic import Recorder, generation


def run(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0
    return result


def rows(text):
    return [line.split() for line in text.splitlines()]


def loop(path, durations, last):
    trace = Recorder()
    for duration in durations:
        with trace.annotation("step"):
            trace.launch("gemm", "gemm", duration=duration)
            trace.launch(last, duration=20)
    return trace.save(path)


def test_split_reports_phases_and_the_kernels_outside(tmp_path):
    trace = generation().save(tmp_path / "trace.json")
    output = run("split", trace, "-o", tmp_path / "new" / "out", "--ignore-annotations").stdout
    assert "15 (3 prefill, 12 decode)" in output
    assert "repeated-run" in output
    assert "231, of which 3 outside" in output


def test_a_single_pass_is_noted_on_standard_error(tmp_path):
    trace = Recorder()
    trace.vision_model(2)
    assert "no repetition" in run("split", trace.save(tmp_path / "t.json"), "-o", tmp_path / "out").stderr


def test_summary_leaves_out_the_warm_up(tmp_path):
    table = rows(run("summary", loop(tmp_path / "a.json", [900, 39, 41], "relu")).stdout)
    assert table[-3:] == [
        ["80.0", "80.0%", "2", "gemm"],
        ["20.0", "20.0%", "1", "relu"],
        ["100.0", "100.0%", "3", "total"],
    ]


def test_summary_compares_two_traces(tmp_path):
    a, b = loop(tmp_path / "a.json", [40] * 3, "relu"), loop(tmp_path / "b.json", [10] * 5, "fused")
    assert rows(run("summary", a, b).stdout)[-4:] == [
        ["80.0", "80.0%", "2", "20.0", "50.0%", "2", "0.25", "gemm"],
        ["-", "-", "-", "20.0", "50.0%", "1", "-", "fused"],
        ["20.0", "20.0%", "1", "-", "-", "-", "-", "relu"],
        ["100.0", "100.0%", "3", "40.0", "100.0%", "3", "0.40", "total"],
    ]


def test_summary_keeps_the_phases_apart(tmp_path):
    decode, prefill = run("summary", generation().save(tmp_path / "t.json")).stdout.split("steady prefill")
    assert (rows(decode)[-3][2], rows(prefill)[-1][2]) == ("15", "16")
