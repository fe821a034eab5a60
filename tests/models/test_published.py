"""The programs for published models and for ranges, on small stand-ins and with no download."""

import importlib
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from models.benchmarks import ranges
from models.benchmarks.ranges import Build, Subject, contest
from models.checks import pretrained as check_pretrained
from models.checks.pretrained import Check
from models.zoo import networks, pretrained

ROOT = Path(__file__).parents[2]


def small_gpt2(seeded):
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 1}
    return pretrained.cached_decoding(
        pretrained.load(transformers.GPT2LMHeadModel, "unused", seeded, **sizes), torch.arange(1, 9)[None]
    )


def test_the_script_knows_every_model():
    assert tuple(pretrained.MODELS) == check_pretrained.EXPORTED


def test_a_seeded_language_model_generates_the_same_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(check_pretrained, "BUILD", tmp_path)
    monkeypatch.setitem(pretrained.MODELS, "gpt2", small_gpt2)
    _, error, fault = Check("gpt2", "torch", "cpu", "fp32", seeded=True).run()
    assert (error < 1e-4, fault) == (True, None)


def test_a_ranged_library_is_timed_only_if_it_agrees_with_the_static_one(tmp_path, monkeypatch):
    class Pool(torch.nn.Module):
        def forward(self, image):
            return scale * torch.nn.functional.max_pool2d(image, 3, stride=2, padding=1)

    monkeypatch.setitem(networks.MODELS, "pool", lambda batch: (Pool(), (torch.zeros(batch, 3, 16, 16),)))
    image = np.linspace(1, 2, 2 * 3 * 9 * 16, dtype=np.float32).reshape(2, 3, 9, 16)
    subject = Subject(lambda: ranges.exported("pool", [2]), {("image_2",): (8, 32)}, [], lambda _: [image])
    monkeypatch.setitem(ranges.SUBJECTS, "pool", subject)
    monkeypatch.setattr(ranges, "BUILD", tmp_path)
    static, scale = Build("cpu", "pool", (9,)), 1
    ranged = Build("cpu", "pool").run()
    assert contest(static, [static.run(), ranged], rounds=3).shape == (3, 2)
    scale = 2
    with pytest.raises(ValueError, match=r"differ by 5\.0e-01"):
        contest(static, [static.run(), ranged], rounds=1)


def test_the_manuals_make_commands_run_programs_that_exist():
    manual = "".join(page.read_text("utf-8") for page in (ROOT / "docs").iterdir())
    commands = re.findall(r"`(make -C models .*?)`", manual)
    assert commands
    for command in commands:
        recipe = subprocess.check_output([*shlex.split(command), "-ns", "PYTHON=python"], cwd=ROOT, text=True)
        program = re.search(r"-m models (\S+)", recipe)[1]
        assert callable(importlib.import_module(f"models.{program}").main)
