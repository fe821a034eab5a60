"""Lets a library that is built with a new glibc load on 2.28.

The linker binds each call to the function's newest version, in the file that holds it where it is linked.
Since 2.28, many of libm's functions have new versions, and those of libpthread and libdl have moved to libc.
So a link sees stubs in place of these three libraries, which list the functions as 2.28 had them. Later
releases keep all of those.

libc itself has no stub. Headers must not call strtol, scanf or their relatives, which are renamed since 2.38.
"""

import platform
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_OLDEST = (2, 28)

_FIRST_VERSIONS = {"x86_64": (2, 2, 5), "aarch64": (2, 17)}

# A stub hides the real library, so this includes what compilers call in place of other functions.
_MATH = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp10 exp2 expm1 fabs fdim
    floor fma fmax fmin fmod frexp hypot ilogb ldexp lgamma llrint llround log log10 log1p log2 logb lrint
    lround modf nearbyint nextafter pow remainder rint round roundeven scalbn sin sincos sinh sqrt tan tanh
    tgamma trunc
"""
_THREADS = """
    pthread_create pthread_detach pthread_getspecific pthread_join pthread_key_create pthread_key_delete
    pthread_mutex_timedlock pthread_mutex_trylock pthread_once pthread_setaffinity_np pthread_setspecific
    pthread_sigmask sem_destroy sem_init sem_post sem_trywait sem_wait
"""
_FUNCTIONS = {
    "libm.so.6": [name + suffix for name in _MATH.split() for suffix in ("", "f")],
    "libpthread.so.0": _THREADS.split(),
    "libdl.so.2": ["dladdr", "dlclose", "dlerror", "dlopen", "dlsym"],
}
# Every other function had its machine's first version.
_LATER_VERSIONS: Mapping[str, tuple[int, ...]] = {
    "pthread_setaffinity_np": (2, 3, 4),
    **dict.fromkeys(("lgamma", "lgammaf"), (2, 23)),
    **dict.fromkeys(("roundeven", "roundevenf"), (2, 25)),
    **dict.fromkeys(("exp2f", "expf", "log2f", "logf", "powf"), (2, 27)),
}


@dataclass(frozen=True)
class Stub:
    """A shared library that only a linker reads: its functions have names and versions, but no code."""

    soname: str
    versions: Mapping[str, Sequence[str]]  # the functions of each

    @property
    def files(self) -> dict[str, str]:
        """The texts that it is built from, by their names."""
        functions = [name for names in self.versions.values() for name in names]
        assembly = "".join(f".globl {name}\n.type {name}, %function\n{name}:\n" for name in functions)
        script = "".join(
            f"{version} {{ {'; '.join(names)}; }};\n" for version, names in self.versions.items()
        )
        return {f"{self.soname}.s": f".text\n{assembly}nop\n", f"{self.soname}.map": script}

    @property
    def arguments(self) -> list[str]:
        """The compiler's, in the folder of those files."""
        assembly, script = self.files
        options = f"-Wl,-soname={self.soname},--version-script={script},-z,noexecstack"
        return ["-shared", "-nostdlib", options, assembly, "-o", self.soname]


def stubs_for(machine: str) -> list[Stub]:
    """There are none where this machine's C library is old enough, or is not glibc."""
    library, release = platform.libc_ver()
    if library != "glibc" or machine not in _FIRST_VERSIONS:
        return []
    if tuple(map(int, release.split(".")[:2])) <= _OLDEST:
        return []
    return [_stub(soname, _FIRST_VERSIONS[machine]) for soname in _FUNCTIONS]


def _stub(soname: str, first: tuple[int, ...]) -> Stub:
    versions = defaultdict(list)
    for name in _FUNCTIONS[soname]:
        version = max(first, _LATER_VERSIONS.get(name, first))
        versions[f"GLIBC_{'.'.join(map(str, version))}"].append(name)
    return Stub(soname, versions)
