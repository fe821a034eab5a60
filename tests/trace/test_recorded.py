"""Traces that PyTorch's CPU profiler records, split with their annotations and without."""

import json

import pytest
import torch
import transformers
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function

from doccc.trace.split import split
from tests.trace.synthetic import ANNOTATIONS, STACKS, column


def generate():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 3)
    model = nn.Sequential(nn.Embedding(50, 16), layers, nn.Linear(16, 50))
    prompts = [torch.randint(50, (3, length)) for length in (9, 6)]
    yield ["prefill", "decode", "decode"] * 2
    for tokens in prompts:
        for _ in range(3):
            with record_function("step"), torch.no_grad():
                tokens = model(tokens)[:, -1:].argmax(-1)


def search():
    """A beam search does much between its passes, some of it many times over."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).eval()
    yield ["prefill"] + ["decode"] * 4
    model.generate(torch.randint(3, 50, (3, 9)), min_new_tokens=5, max_new_tokens=5, num_beams=2)


def train():
    blocks = [nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(4)]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(256, 5))
    images = torch.randn(3, 4, 8, 8)
    yield [None] * 4
    for _ in range(4):
        with record_function("step"):
            model(images).square().mean().backward()


def record(work, path):
    """`work` prepares, yields its iterations' phases, and then runs. Returns those phases."""
    steps = work()
    phases = next(steps)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, with_stack=True) as profiler:
        next(steps, None)
    profiler.export_chrome_trace(str(path))
    return phases


def test_a_beam_search_is_cut_at_its_passes_alone(tmp_path):
    phases = record(search, tmp_path / "trace.json")
    assert column(split(tmp_path / "trace.json", tmp_path / "out"), "phase") == phases


@pytest.mark.parametrize("work", [generate, train])
def test_stripping_annotations_and_stacks_changes_nothing(tmp_path, work):
    path = tmp_path / "trace.json"
    phases = record(work, path)
    events = json.loads(path.read_text())["traceEvents"]

    annotated = split(path, tmp_path / "out")
    assert (annotated["method"], annotated["unit"]) == ("annotations", "operators")
    assert column(annotated, "phase") == phases
    for without in (ANNOTATIONS, ANNOTATIONS + STACKS):
        path.write_text(json.dumps([event for event in events if event.get("cat") not in without]))
        stripped = split(path, tmp_path / "out")
        assert column(stripped, "phase") == phases
        assert column(stripped, "batch") == [3] * len(phases)
        assert column(stripped, "kernels") == pytest.approx(column(annotated, "kernels"), rel=0.05)
