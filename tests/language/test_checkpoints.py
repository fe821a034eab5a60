"""A checkpoint's code is never run, only safetensors are read, and a bad one gets a clear error."""

import json

import pytest
import safetensors.torch
import torch

import doccc
from doccc.frontend.language import checkpoints, describing
from doccc.options import Options
from models.zoo.generators import seeded
from tests.language.support import CHAT_TEMPLATE, byte_tokenizer

GENERATION = "generation_config.json"


@pytest.fixture
def folder(tmp_path):
    seeded("llama").save_pretrained(tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_own_code(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    configure(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})


def pickled(folder):
    torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def with_a_pickled_shard(folder):
    index = {"weight_map": {"lm_head.weight": "pytorch_model.bin"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "model.safetensors").unlink()


def only_in_onnx(folder):
    (folder / "model.safetensors").rename(folder / "decoder_model_merged.onnx")


def only_an_adapter(folder):
    (folder / "config.json").rename(folder / "adapter_config.json")


def with_a_tokenizer(text):
    return lambda folder: (folder / "tokenizer.json").write_text(text, encoding="utf-8")


def cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (with_own_code, "is never run"),
        (pickled, "only safetensors are read. Load it with transformers"),
        (only_in_onnx, "decoder_model_merged.onnx --context"),
        (only_an_adapter, "merge_and_unload"),
        (with_a_tokenizer("version https://git-lfs"), "tokenizer.json is a Git LFS pointer"),
        (with_a_tokenizer("\N{BYTE ORDER MARK}{}"), "tokenizer.json starts with a byte order mark"),
        (lambda folder: configure(folder, model_type=None), "has no model_type"),
        (with_a_pickled_shard, "only its own safetensors"),
        (cut_short, "cannot load"),
        (lambda folder: configure(folder, num_hidden_layers=3), "lacks 9 weights"),
        (lambda folder: configure(folder, architectures=["LlamaModel"]), "no model that generates text"),
        (lambda folder: configure(folder, quantization_config={"bits": 4}), "already quantized"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot read"),
        (lambda folder: configure(folder, vocab_size=9), r"\[320, 64\], but its config.json needs \[9, 64"),
        (lambda folder: (folder / GENERATION).write_text("{"), "cannot read .*generation_config"),
        (lambda folder: (folder / GENERATION).write_text('{"eos_token_id": "</s>"}'), "must be token ids"),
    ],
)
def test_a_bad_checkpoint_is_refused(folder, damage, complaint):
    damage(folder)
    with pytest.raises(doccc.InputError, match=complaint):
        doccc.compile(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"context": 1}, "at least 2"),
        ({"dims": {"batch": 4}}, "no dimension 'batch'"),
        ({"dims": {"tokens": 8}}, "one token at a time"),
        ({"input_names": ["ids"]}, "are fixed"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(folder, options, complaint):
    with pytest.raises(doccc.InputError, match=complaint):
        doccc.compile(folder, **options)


def test_a_byte_order_mark_changes_no_setting(folder):
    byte_tokenizer().save_pretrained(folder)
    (folder / GENERATION).write_text('{"eos_token_id": [7, 9.0]}', encoding="utf-8-sig")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE, encoding="utf-8-sig")
    record = describing.describe(checkpoints.load(str(folder), Options(), lambda *_: None), 8)
    assert (record.end_tokens, record.text.chat_template) == ([7, 9], CHAT_TEMPLATE)


def test_one_file_that_was_saved_over_shards_is_read(folder):
    model = seeded("llama")
    model.save_pretrained(folder, max_shard_size="200KB")
    model.lm_head.weight.fill_(3)
    model.save_pretrained(folder)
    assert (checkpoints.load(str(folder), Options(), lambda *_: None).lm_head.weight == 3).all()


def test_a_context_is_only_for_language_models():
    with pytest.raises(doccc.InputError, match="--context is for a language model"):
        doccc.compile(torch.nn.ReLU(), torch.ones(2), context=8)


def test_a_name_that_the_hub_cannot_have_is_refused(cli):
    result = cli("compile", "hf:a/b/c")
    assert (result.status, "cannot download hf:a/b/c" in result.err) == (2, True)


def test_a_near_miss_is_told_what_to_give(folder, cli):
    assert "give hf:org/Llama-3.2-1B" in cli("compile", "org/Llama-3.2-1B").err
    assert "hf:" not in cli("compile", "absent/model.onnx").err
    for name in ("model.safetensors", "config.json"):
        assert f"give its folder, {folder}" in cli("compile", folder / name).err
    assert f"such as {folder}" in cli("compile", folder.parent).err
