"""Says what a file is, when it is given as a model and is none. Nothing in it is unpickled or run."""

import os
import re
import zipfile
from pathlib import Path

from doccc.errors import InputError

ONNX_SUFFIXES = {
    ".onnx": "protobuf",
    **dict.fromkeys((".onnxtxt", ".onnxtext"), "onnxtxt"),
    **dict.fromkeys((".txtpb", ".textproto", ".prototxt", ".pbtxt"), "textproto"),
    **dict.fromkeys((".onnxjson", ".json"), "json"),
}
"""The formats that `onnx.save` writes for them."""

ADAPTER_CONFIG = "adapter_config.json"

_WEIGHTS_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_STATE_DICT_ADVICE = (
    "A state dict or checkpoint holds weights but no graph: load it into its module, and save that "
    "with torch.export.save as a .pt2 file"
)


def checked(path: Path) -> Path:
    start = start_of(path)
    if not start:
        raise InputError(f"{path} is empty")
    if path.name == "config.json":
        raise InputError(f"{path} holds only settings. For a language model, give its folder, {path.parent}")
    if _PICKLE.match(start) or (start.startswith(b"PK") and _is_saved_by_torch(path)):
        raise InputError(f"{path} is a pickle, not a model that doccc reads. {_STATE_DICT_ADVICE}")
    return path


def start_of(path: Path) -> bytes:
    """The first bytes of a file that can be read, and that is more than a stand-in for itself."""
    try:
        with path.open("rb") as stream:
            start = stream.read(64)
    except OSError as error:
        hint = f", but {without_config(path)}" if isinstance(error, IsADirectoryError) else ""
        if _looks_like_hub_name(path):
            hint = f". For a model on Hugging Face, give hf:{path}"
        raise InputError(f"cannot read {path}: {error.strerror}{hint}") from error
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`")
    return start


def without_config(folder: Path) -> str:
    """What to say, after its name, of a folder that has no config.json."""
    if (folder / ADAPTER_CONFIG).exists():
        return "holds only an adapter: merge it into its model with PEFT's merge_and_unload, and save that"
    inner = sorted([*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")])
    hint = f". Give one that has, such as {inner[-1].parent}" if inner else ""
    return f"has no config.json, as a checkpoint has{hint}"


def unknown_kind(path: Path) -> InputError:
    advice = "Give an .onnx file, a .pt2 file or file.py:function"
    if path.suffix == ".py":
        advice = f"Name the function that returns (module, example_inputs), as in {path}:function"
    elif path.suffix == ".safetensors" and path.with_name("config.json").exists():
        advice = f"For a language model, give its folder, {path.parent}"
    elif path.suffix == ".gguf":
        advice = "Give the checkpoint that it was made from, as hf:ORG/NAME, with --weights"
    elif path.suffix in _WEIGHTS_SUFFIXES:
        advice = _STATE_DICT_ADVICE
    return InputError(f"{path} is not a model that doccc reads. {advice}")


def _looks_like_hub_name(path: Path) -> bool:
    """ORG/NAME, where there is no folder ORG. A dot in such a name is that of a number, as in Llama-3.2."""
    return len(path.parts) == 2 and not (os.path.lexists(path.parent) or path.suffix[1:2].isalpha())


def _is_saved_by_torch(path: Path) -> bool:
    """By torch.save. What is left of a cut-off export can end in such an archive, but not start as one."""
    try:
        with zipfile.ZipFile(path) as archive:
            first = (entry for entry in archive.infolist() if entry.header_offset == 0)
            return any(entry.filename.endswith("/data.pkl") for entry in first)
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return False
