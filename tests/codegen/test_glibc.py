"""What a library asks of glibc, all of which 2.28 must have."""

import re
import subprocess

import pytest

from doccc.codegen import glibc
from doccc.codegen.cache import Cache
from doccc.codegen.library import prepare_link
from doccc.codegen.linking import link_arguments, write_data
from doccc.codegen.toolchain import Toolchain, Unit, run
from tests.backend_cpu.support import require
from tests.support.symbols import assert_loads_on_old_glibc, imports_of


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_every_function_of_the_stubs_is_in_the_real_glibc_under_that_version(tmp_path, machine):
    require(f"{machine}-linux-gnu-g++")
    toolchain, stubs = Toolchain(machine), glibc.stubs_for(machine)
    if not stubs:
        pytest.skip("this C library needs no stubs")
    names = [name for stub in stubs for names in stub.versions.values() for name in names]
    source = f'extern "C" char {", ".join(names)}; char* all[] = {{&{", &".join(names)}}};'
    (built,) = toolchain.build([Unit(source, flags=("-fno-builtin",))], tmp_path, Cache())
    data = write_data(tmp_path, {}, {}, ["all"], machine)
    prepare_link(data, toolchain, Cache())
    run([*toolchain.cxx, *link_arguments("all.so", [str(built.path)], data, tmp_path, "all.so")], tmp_path)

    assert_loads_on_old_glibc(tmp_path / "all.so")
    real = ""
    for soname in ("libc.so.6", *(stub.soname for stub in stubs)):
        path = run([*toolchain.cxx, f"-print-file-name={soname}"]).stdout.strip()
        real += subprocess.check_output(["readelf", "--wide", "--dyn-syms", path], text=True)
    wanted = {(name, version) for name, version, _ in imports_of(tmp_path / "all.so")}
    assert set(names) <= {name for name, _ in wanted}
    assert wanted <= set(re.findall(r"(\w+)@+GLIBC_([\d.]+)", real))


@pytest.mark.parametrize("library", [("glibc", "2.28"), ("glibc", "2.17"), ("", "")])
def test_an_old_glibc_or_another_c_library_is_linked_as_it_is(monkeypatch, library):
    monkeypatch.setattr(glibc.platform, "libc_ver", lambda: library)
    assert glibc.stubs_for("x86_64") == []
