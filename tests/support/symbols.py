"""Reading what a library imports."""

import re
import subprocess

# glibc 2.28 looks for a function only in the file that the library names for it.
_HOMES = {
    "libdl.so.2": "dl(open|close|sym|error|addr)",
    "libpthread.so.0": "sem_.*|pthread_(?!self|equal|attr_|mutex_(un)?lock).*",
}


def imports_of(library):
    """The name, version and file of each function that comes from glibc."""
    text = subprocess.check_output(["readelf", "--wide", "--dyn-syms", "--version-info", library], text=True)
    files = {
        number: file
        for file, versions in re.findall(r"File: (\S+).*((?:\n.*Name: .*)+)", text)
        for number in re.findall(r"Version: (\d+)", versions)
    }
    found = re.findall(r"UND (\w+)@GLIBC_(\S+) \((\d+)\)", text)
    return [(name, version, files[number]) for name, version, number in found]


def assert_loads_on_old_glibc(library):
    imports = imports_of(library)
    assert imports
    for name, version, file in imports:
        assert tuple(map(int, version.split("."))) <= (2, 28), f"{name} needs glibc {version}"
        assert not re.search("scanf|strtou?l", name), f"glibc 2.38 would give {name} a new version"
        for home, pattern in _HOMES.items():
            assert file == home or not re.fullmatch(pattern, name), f"{name} is not in {file}"
