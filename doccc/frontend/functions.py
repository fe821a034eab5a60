"""Imports the functions of one library, which share their options and their state."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from doccc.errors import InputError
from doccc.frontend import import_model, is_exported, load_model
from doccc.frontend.sizes import require
from doccc.ir.program import Program
from doccc.options import ImportOptions

_KEYED_OPTIONS = {"dims": "dimension", "shapes": "input", "bounds": "bounded node"}


class Imported(NamedTuple):
    """A function, with the options that would import it by itself."""

    program: Program
    options: ImportOptions


def import_functions(models: Mapping[str, Any], options: ImportOptions) -> dict[str, Imported]:
    """Each of `models` is a model, a module with its examples, or a program that is imported already."""
    own = {name: _options_for(name, models, options) for name in models}
    programs = {name: model for name, model in models.items() if isinstance(model, Program)}
    loaded = {}
    for name in (name for name in models if name not in programs):
        model, examples = models[name] if isinstance(models[name], tuple) else (models[name], None)
        with blaming(name):
            loaded[name] = load_model(model, examples, own[name])
    programs |= {name: loaded.pop(name) for name in list(loaded) if isinstance(loaded[name], Program)}
    exported = {name: model for name, model in loaded.items() if is_exported(model)}
    files = {name: model for name, model in loaded.items() if name not in exported}
    require(
        files or not options.state,
        "state= is for ONNX models. A module's state is the buffers that it writes",
    )
    programs |= _import_onnx(files, own, options.state) if files else {}
    _import_exported(exported, own, programs)
    _check_all_used(options, own)
    return {name: Imported(programs[name], _as_used(own[name])) for name in models}


@contextlib.contextmanager
def blaming(function: str | None) -> Iterator[None]:
    """Has an error in the user's input name the function that it is about."""
    try:
        yield
    except InputError as error:
        if function is None:
            raise
        raise InputError(f"in function {function!r}: {error}") from error


def _options_for(name: str, models: Mapping[str, Any], options: ImportOptions) -> ImportOptions:
    """A key that starts with `FUNCTION:` is for that function alone, and comes before the others."""

    def scoped(option: str) -> Any:
        given = getattr(options, option)
        general = {key: value for key, value in given.items() if _scope_of(key, models) is None}
        return general | {
            key.partition(":")[2]: v for key, v in given.items() if _scope_of(key, models) == name
        }

    return replace(
        options,
        **{option: scoped(option) for option in _KEYED_OPTIONS},
        **options.by_function.get(name, {}),
        by_function={},
        state={},
        used_keys=set(),
    )


def _scope_of(key: str, functions: Mapping[str, Any]) -> str | None:
    function, colon, _ = key.partition(":")
    return function if colon and function in functions else None


def _import_onnx(
    files: Mapping[str, Any], options: Mapping[str, ImportOptions], patterns: Mapping[str, str]
) -> dict[str, Program]:
    from doccc.frontend.onnx.importer import OnnxModel
    from doccc.frontend.onnx.state import plan_state

    models, programs = {}, {}
    for name, file in files.items():
        with blaming(name):
            models[name] = OnnxModel(file, options[name])
    plan = plan_state(patterns, list(models.values()))
    for name, model in models.items():
        with blaming(name):
            programs[name] = model.imported(plan)
    return programs


def _import_exported(
    exported: Mapping[str, Any], options: Mapping[str, ImportOptions], programs: dict[str, Program]
) -> None:
    """A buffer that any function writes is state in those that only read it too.

    Only its import tells what a function writes, so an earlier one may then have to be imported again.
    """
    known: dict[str, frozenset[str]] = {}  # the state that each was imported with
    for name in [*exported, *exported]:
        state = frozenset(port.name for program in programs.values() for port in program.signature.state)
        if name in programs:
            own = {port.name for port in programs[name].signature.state}
            if (state - own - known[name]).isdisjoint(exported[name].graph_signature.buffers):
                continue
        with blaming(name):
            programs[name] = import_model(exported[name], None, _for_export(options[name], state))
        known[name] = state


def _for_export(options: ImportOptions, state: frozenset[str]) -> ImportOptions:
    return replace(options, shared_state=state, dynamic_shapes=None)


def _check_all_used(options: ImportOptions, own: Mapping[str, ImportOptions]) -> None:
    for option, kind in _KEYED_OPTIONS.items():
        for key in getattr(options, option):
            if function := _scope_of(key, own):
                name = key.partition(":")[2]
                require(
                    (option, name) in (own[function].used_keys or ()), f"{function!r} has no {kind} {name!r}"
                )
            else:
                is_used = any((option, key) in (each.used_keys or ()) for each in own.values())
                require(is_used, f"no function has the {kind} {key!r}")


def _as_used(own: ImportOptions) -> ImportOptions:
    def used(option: str) -> Any:
        return {key: v for key, v in getattr(own, option).items() if (option, key) in (own.used_keys or ())}

    return replace(own, **{option: used(option) for option in _KEYED_OPTIONS}, used_keys=None)
