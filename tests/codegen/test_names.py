import re
import subprocess
from pathlib import Path

import pytest

from doccc import InputError
from doccc.codegen.names import check_name, name_for


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("resnet.so", "resnet"),
        ("my net-v1.2.so", "my_net_v1_2"),
        ("3d.so", "model_3d"),
        ("__x.so", "x"),
        ("-.so", "model"),
        ("timer.so", "model_timer"),
        ("doccc.so", "model_doccc"),
        ("semantic.so", "semantic"),
    ],
)
def test_a_stem_becomes_an_identifier(file, name):
    assert name_for(Path(file)) == name


def test_stems_in_another_script_get_distinct_names():
    names = {check_name(name_for(Path(file))) for file in ("模型.so", "网络.so", "сеть.so")}
    assert len(names) == 3


@pytest.mark.parametrize("name", ["", "a b", "1a", "é", "a\n", "pthread", "_x"])
def test_a_bad_name_is_refused(name):
    with pytest.raises(InputError):
        check_name(name)


def test_no_name_can_shadow_a_symbol_of_this_machines_libc():
    libc = subprocess.check_output(["g++", "-print-file-name=libc.so.6"], text=True).strip()
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", libc], text=True)
    stems = set(re.findall(r" (\w+)_(?:create|run|synchronize|destroy|signature|private)\b", symbols))
    assert "timer" in stems
    assert not stems & {name_for(Path(f"{stem}.so")) for stem in stems}
