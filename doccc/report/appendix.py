"""The private part of a library's report: its regions' listings, and their work at any dimensions."""

import zlib

import msgspec

from doccc.errors import InputError
from doccc.options import Options, Scheme
from doccc.runtime.formulas import Formula
from doccc.runtime.metadata import Metadata

APPENDIX_VERSION = 1
_COMPRESSION = 3  # higher levels gain little


class KernelListing(msgspec.Struct, frozen=True):
    arch: str
    name: str
    scheduled: str
    code: str


class RegionListing(msgspec.Struct, frozen=True):
    """`kernels` are positions among the appendix's. `arithmetic` is the type that it multiplies in.

    `places` has, for each of its outputs, the home and the position on each architecture. The work is that
    of one run, and `runs` is how many a call makes, or None where the data decide that or its size.
    """

    canonical: str
    kernels: list[int]
    arithmetic: str
    flops: Formula
    bytes: Formula
    places: list[list[tuple[str, int]]]
    runs: Formula | None = 1


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class Appendix(_Versioned, frozen=True):
    regions: list[RegionListing]
    kernels: list[KernelListing]
    options: Options  # those that shape the regions
    schemes: dict[str, Scheme] = {}  # what calibration chose

    def packed(self) -> bytes:
        return zlib.compress(msgspec.json.encode(self), _COMPRESSION)


def read_appendix(metadata: Metadata) -> Appendix:
    if not metadata.appendix:
        raise InputError(f"{metadata.path} has lost its listings: compile it again")
    try:
        text = zlib.decompress(metadata.appendix)
        if msgspec.json.decode(text, type=_Versioned).version > APPENDIX_VERSION:
            raise InputError(f"a later doccc built {metadata.path}: upgrade doccc to read its listings")
        return msgspec.json.decode(text, type=Appendix)
    except (zlib.error, ValueError) as error:
        raise InputError(f"{metadata.path} has damaged listings: {error}") from error
