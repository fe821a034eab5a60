"""Users' text in C: a library's name, and string literals."""

import hashlib
import os
import re
from pathlib import Path

from doccc.errors import InputError

# Names for which NAME_create, NAME_run or another export would be, or may become, the system's or ours.
_TAKEN = re.compile(
    r"(_|pthread|posix_|doccc$|DOCCC).*"
    r"|(auth|clnt|svc|xdr)(des|des_pk|none|unix|unixfd|raw|tcp|udp|fd|mem|rec|stdio)?"
    r"|aio|argz|cnd|epoll|gai|io|memfd|mtx|sem|thrd|timer|timerfd|tss"
)


def check_name(name: str) -> str:
    """`name`, if it can start every symbol of a library."""
    if not (name.isascii() and name.isidentifier()):
        raise InputError(f"the name {name!r} is not a C identifier: use only letters, digits and _")
    if _TAKEN.fullmatch(name):
        raise InputError(f"the name {name!r} could clash with the C library's or doccc's own: choose another")
    return name


def name_for(library: Path) -> str:
    """The name of a library that was given none: its stem, as an identifier that clashes with nothing."""
    stem = library.stem
    name = re.sub(r"[^A-Za-z0-9_]", "_", stem).strip("_")
    if not name or name[0].isdigit() or _TAKEN.fullmatch(name):
        name = f"model_{name}".rstrip("_")
    if not stem.isascii():  # otherwise all stems in another script would get the same name
        name += "_" + hashlib.sha256(os.fsencode(stem)).hexdigest()[:8]
    return name


def c_string(text: str) -> str:
    """An ASCII literal for `text` in UTF-8, which is also safe inside a comment."""
    return '"{}"'.format("".join(map(_escape, text.encode(errors="replace"))))


def _escape(byte: int) -> str:
    plain = " " <= chr(byte) <= "~" and chr(byte) not in '"\\?*'  # `?` starts a trigraph, `*` ends a comment
    return chr(byte) if plain else f"\\{byte:03o}"
