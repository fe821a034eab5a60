import gzip
import json
from decimal import Decimal

import pytest

from doccc.errors import InputError
from doccc.trace.reader import read_events
from doccc.trace.split import split
from tests.trace.synthetic import column, generation

EVENTS = generation([(5, 2)]).events
TEXT = json.dumps({"before": {"a": [1]}, "traceEvents": EVENTS, "after": [2]}, indent=1)


def read(tmp_path, data):
    (tmp_path / "trace").write_bytes(data)
    header = {}
    return list(read_events(tmp_path / "trace", header)), header


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_content_tells_the_encoding(tmp_path, encoding, pack):
    assert read(tmp_path, pack(TEXT.encode(encoding))) == (EVENTS, {"before": {"a": [1]}, "after": [2]})


def test_a_bare_list_of_events_is_a_trace(tmp_path):
    assert read(tmp_path, json.dumps(EVENTS).encode()) == (EVENTS, {})


def test_a_profilers_loose_json_is_read_and_its_numbers_stay_exact(tmp_path):
    event = b'{"name": "a\x01b\xff", "rate": inf, "ts": 1751410836000000.123, "id": 18446744073709551615}'
    expected = {"name": "a b\ufffd", "rate": None, "ts": Decimal("1751410836000000.123"), "id": 2**64 - 1}
    assert read(tmp_path, b"[" + b",".join([event] * 5000) + b"]")[0] == [expected] * 5000


def test_begin_and_end_events_make_a_span(tmp_path):
    trace = generation([(5, 2)])
    for event in [event for event in trace.events if event.get("cat") == "user_annotation"]:
        trace.events.remove(event)
        end = event["ts"] + event.pop("dur")
        trace.events += [event | {"ph": "B"}, event | {"ph": "E", "ts": end}]
    summary = trace.split(tmp_path)
    assert (summary["method"], column(summary, "kernels")) == ("annotations", [16, 15, 15])


@pytest.mark.parametrize("number", [float, str])
def test_sizes_that_another_tool_wrote_again_still_tell_batch_and_phase(tmp_path, number):
    trace = generation([(5, 1)])
    trace.events = json.loads(json.dumps(trace.events), parse_int=number)
    summary = trace.split(tmp_path)
    assert (column(summary, "batch"), column(summary, "phase")) == ([2, 2], ["prefill", "decode"])


BAD = [
    (b"", "not a trace: the file is empty"),
    (b"name,time\nconv,3\n", "not a trace"),
    (bytes(range(256)), "not a trace"),
    (b'{"model": "x"}', 'no list of "traceEvents"'),
    (b"[1, 2]", "not a trace"),
    (b"[INFO] started\n", "not a trace"),
    (b'{"traceEvents": []}', "no events"),
    (b'[{"ph": "i", "ts": 1}]', "no kernels and no operators"),
    (b'[{"ph": "X", "name": "a", "ts": "soon"}]', "event 1 .*valid time"),
    (gzip.compress(TEXT.encode())[:-200], "cut off"),
    (gzip.compress(TEXT.encode())[:-8] + bytes(8), "damaged gzip"),
    (TEXT.replace('"dur"', "dur").encode(), "is damaged"),
    *((TEXT.encode()[:size], "cut off") for size in (1, 6, 20, 60, 1000, 1001, 1007, -12, -1)),
]


@pytest.mark.parametrize("ending", ["", ",\n"])
def test_a_bare_list_of_events_may_stay_open(tmp_path, ending):
    events = [{"ph": "X", "name": name, "args": {"n": 1}} for name in "ab"]
    path, text = tmp_path / "trace", json.dumps(events).removesuffix("]")
    path.write_text(text + ending)
    assert list(read_events(path, {})) == events
    path.write_text(text.removesuffix("}") + ending)
    with pytest.raises(InputError, match="cut off"):
        list(read_events(path, {}))


@pytest.mark.parametrize(("data", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_file_gets_its_cause_and_leaves_nothing_behind(tmp_path, data, message):
    (tmp_path / "trace").write_bytes(data)
    with pytest.raises(InputError, match=message):
        split(tmp_path / "trace", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["trace"]


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*absent\.json"):
        split(tmp_path / "absent.json", tmp_path / "out")
