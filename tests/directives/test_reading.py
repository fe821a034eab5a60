"""Reading directives: what is refused before a model is looked at, and how a file may be saved."""

import pytest

import doccc
from doccc.directives.entries import Entry, Split
from doccc.directives.reading import read_directives
from tests.directives.support import directed

TEXT = """# Für die letzte Schicht
[[region]]
match = "*läyer4*"
max_registers = { cuda = 64 }
stream = { axis = 0, chunks = 4 }
precision = "fp32"
dims = { batch = [1, 8], length = 5 }
"""
ENTRY = Entry(
    1,
    "",
    "*läyer4*",
    dims={"batch": (1, 8), "length": (5, 5)},
    precision="fp32",
    stream=Split(0, 4),
    max_registers={"cuda": 64},
)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \t\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_the_way_a_file_is_saved_changes_nothing(tmp_path, encoding, ending):
    path = tmp_path / "schedule.toml"
    path.write_bytes(TEXT.replace("\n", ending).encode(encoding))

    assert read_directives(path) == (ENTRY,)


def test_a_dict_says_the_same_as_a_file():
    assert read_directives({"version": 1, "region": [ENTRY.table]}) == (ENTRY,)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"presicion": "fp32"}, "unknown key 'presicion'; did you mean 'precision'"),
        ({"precision": "fp4"}, "precision must be one of fp32, tf32, fp16, bf16, int8, fp8, not 'fp4'"),
        ({"fuse": "false"}, "fuse must be true or false"),
        ({"fuse": False, "part": 0}, "cannot go with part"),
        ({"max_registers": 64}, "must be a table by device API"),
        ({"max_registers": {"cuda": 23}}, "max_registers.cuda must be from 24 to 255"),
        ({"max_registers": {"cuda": 256}}, "max_registers.cuda must be from 24 to 255"),
        ({"max_registers": {"cuda": True}}, "must be an integer"),
        ({"max_registers": {"cdua": 64}}, "did you mean 'cuda'"),
        ({"stream": {"axis": 0}}, "needs both axis and chunks"),
        ({"stream": {"axis": 0, "chunks": 0}}, "stream.chunks must be at least 1"),
        ({"stream": {"axis": 0.0, "chunks": 2}}, "stream.axis must be an integer"),
        ({"dims": {"batch": [4, 2]}}, "the largest size of dims.batch must be at least 4"),
        ({"parameters": {"rows": "4"}}, "parameters.rows must be an integer"),
    ],
    ids=str,
)
def test_a_bad_entry_is_named_with_the_cause(keys, cause):
    with pytest.raises(doccc.InputError, match=f"entry 2 .match = 'b'.: .*{cause}"):
        read_directives(directed({"match": "a"}, {"match": "b", **keys}))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 2\n[[later]]", "its version is 2, and this doccc reads version 1"),
        ('[region]\nmatch = "a"', r"head each entry with \[\[region\]\]"),
        ("[[regions]]", "did you mean 'region'"),
        ("[[region]]\nfuse = false", "entry 1: it needs match"),
        ("[[region]]\nmatch = *a*", "is not a TOML file: .*line 2"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text)

    with pytest.raises(doccc.InputError, match=f"mine.toml.*{cause}"):
        read_directives(tmp_path / "mine.toml")


def test_a_missing_file_is_an_input_error(tmp_path):
    with pytest.raises(doccc.InputError, match="cannot read the schedule"):
        read_directives(tmp_path / "absent.toml")
