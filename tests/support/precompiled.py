"""Has g++ parse the kernels' headers once for each set of flags, which is half of a small kernel's build.

The flags and the object code stay as they are.
"""

import os
import re
import threading
from collections import Counter
from dataclasses import replace
from unittest import mock

import msgspec

from doccc.codegen.toolchain import INCLUDE, Toolchain

_FIRST_INCLUDE = re.compile(r'#include "(doccc/(?:cpu/kernel\.h|device/kernel\.cuh))"\n')
_WORTH_IT = 4  # units with the same flags


def precompiling_in(folder):
    """A patch, under which every Toolchain with the default compiler keeps such headers in `folder`."""
    compile_plainly, lock = Toolchain._compile, threading.Lock()
    uses, homes = Counter(), {}

    def home_of(toolchain, header, name):
        """The folder in which g++ finds it precompiled, once it has been wanted often enough."""
        digests = {include: toolchain._digest_headers(include) for include in (*header.includes, INCLUDE)}
        key = toolchain._key(header, digests)
        with lock:
            uses[key] += 1
            if uses[key] >= _WORTH_IT and key not in homes:
                path = folder / key / f"{name}.gch"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(msgspec.msgpack.decode(compile_plainly(toolchain, header))[0])
                homes[key] = folder / key
            return homes.get(key)

    def compile_unit(toolchain, unit):
        first = _FIRST_INCLUDE.match(unit.source)
        if first and unit.language == "c++" and "CXX" not in os.environ:
            header = replace(unit, source=first[0], flags=(*unit.flags, "-xc++-header"))
            if home := home_of(toolchain, header, first[1]):
                unit = replace(unit, flags=(*unit.flags, f"-I{home}"))
        return compile_plainly(toolchain, unit)

    return mock.patch.object(Toolchain, "_compile", compile_unit)
