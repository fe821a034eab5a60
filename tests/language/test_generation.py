"""A checkpoint's folder becomes a library that generates, from Python, the command line and C."""

import io
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

import doccc
from doccc.runtime.language import TextRecord
from doccc.runtime.text import Tokenizer
from models.zoo.generators import seeded
from tests.language.support import byte_tokenizer, greedy
from tests.support.commands import cli as command

ROOT = Path(__file__).parents[2]
CONTEXT = 60
PROMPT = [5, 80, 211, 7, 99, 41, 12, 160, 33, 250, 18]
ENDING = [9, 9, 100]  # a prompt whose answer soon reaches the end token


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """One call takes 8 tokens, so most prompts need several."""
    folder, reference, tokenizer = tmp_path_factory.mktemp("chat"), seeded("llama"), byte_tokenizer()
    reference.generation_config.eos_token_id = greedy(reference, [ENDING], 3)[-1]
    reference.save_pretrained(folder / "chat", max_shard_size="200KB")
    tokenizer.save_pretrained(folder / "chat")
    options = "--context", CONTEXT, "--dim", "tokens=1..8", "-o", folder
    result = command("compile", folder / "chat", *options, on_terminal=True)
    assert result.status == 0, result.err
    path = folder / "chat.so"
    return SimpleNamespace(
        path=path, model=doccc.load(path), reference=reference, tokenizer=tokenizer, log=result.err
    )


def test_the_build_shows_its_stages(built):
    assert all(f"chat.so: {stage}" in built.log for stage in ("load", "export", "build"))


def test_a_call_adds_its_tokens_and_gives_the_last_logits(built):
    expected = built.reference(torch.tensor([PROMPT])).logits
    np.testing.assert_allclose(built.model(np.array([PROMPT[:8]])), expected[:, 7], atol=1e-4)
    np.testing.assert_allclose(built.model(np.array([PROMPT[8:]])), expected[:, -1], atol=1e-4)
    assert built.model.state.dims == {"past": len(PROMPT)}


@pytest.mark.parametrize(
    ("prompt", "most", "ended_by"),
    [(PROMPT, 6, "max_new_tokens"), (ENDING, 6, "end_token"), (PROMPT * 5, None, "context")],
)
def test_greedy_tokens_are_those_of_transformers(built, prompt, most, ended_by):
    generation = built.model.generate(prompt, max_new_tokens=most)
    assert list(generation) == greedy(built.reference, [prompt], most or CONTEXT - len(prompt))
    assert generation.ended_by == ended_by


def test_logits_that_leave_no_choice_are_an_error_with_a_remedy(built):
    greedy_choice, sample = built.model.functions["greedy"], built.model.functions["sample"]
    settings = np.float32(1), np.int64(0), np.float32(1)
    logits = np.zeros(greedy_choice.inputs[0].shape, np.float32)
    with pytest.raises(doccc.InputError, match=r"'top_p': the temperature must be finite, and [\w ]*$"):
        sample(logits, np.float32(np.nan), *settings[1:])
    logits[0, 7] = np.nan
    for spoiled in (logits, np.full_like(logits, -np.inf)):
        with pytest.raises(doccc.InputError, match=r"'logits': the logits hold a NaN.* --precision bf16"):
            greedy_choice(spoiled)
        with pytest.raises(doccc.InputError, match="'logits': the logits hold a NaN"):
            sample(spoiled, *settings)


class _Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        return x + self.count.add_(1)


def test_another_models_state_is_refused(built):
    with pytest.raises(doccc.InputError, match="a state from this model's new_state"):
        built.model.generate(PROMPT, state=doccc.compile(_Counter(), (torch.ones(1),)).new_state())


def test_a_state_holds_all_that_was_handed_out(built):
    state = built.model.new_state()
    first = next(built.model.generate(PROMPT, state=state))
    rest = list(built.model.generate([44], max_new_tokens=4, state=state))
    assert rest == greedy(built.reference, [[*PROMPT, first, 44]], 4)
    assert state.dims == {"past": len(PROMPT) + 6}


def test_nothing_goes_past_the_context(built):
    state = built.model.new_state()
    assert list(built.model.generate([7] * (CONTEXT - 2), max_new_tokens=0, state=state)) == []
    with pytest.raises(
        doccc.InputError, match="3 tokens after the 58 in the state, and the context holds 60"
    ):
        built.model.generate([7] * 3, state=state)
    with pytest.raises(doccc.InputError, match="the context holds 60 tokens"):
        built.model(np.array([[7] * 3]), state=state)
    assert list(built.model.generate([7] * 2, state=state)) == []
    with pytest.raises(doccc.InputError, match=r"the state is full: past is 60, .* --context"):
        built.model(np.array([[7]]), state=state)
    with pytest.raises(doccc.InputError, match="has over 60 tokens"):
        built.model.generate("word " * 10**6)


def test_a_seed_decides_a_sample_on_any_thread(built):
    def sample(seed, **options):
        return list(built.model.generate(PROMPT, 12, temperature=2.0, seed=seed, **options))

    with ThreadPoolExecutor(3) as pool:
        first, again, other = pool.map(sample, (1, 1, 2))
    assert first == again != other
    assert sample(None) != sample(None)
    assert sample(1, top_k=1) == sample(1, top_k=999, top_p=0) == greedy(built.reference, [PROMPT], 12)


@pytest.mark.parametrize(
    ("prompt", "options", "complaint"),
    [
        ([], {}, "is empty"),
        ([1, 320], {}, "320 is not in the vocabulary"),
        ([[1, 2], [3, 4]], {}, "one sequence of token ids"),
        ([1.5], {}, "one sequence of token ids"),
        ("\udcff", {}, "not valid Unicode"),
        ([1], {"chat": True}, "a chat is a string"),
        ([{"role": "tool", "content": ""}], {}, "no tools here"),
        ([1], {"temperature": float("nan")}, "temperature must be"),
        ([1], {"top_p": 1.5}, "top_p must be"),
        ([1], {"top_k": 0.5}, "top_k must be"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens must be"),
        ([1], {"language": "en"}, "takes speech"),
    ],
)
def test_a_bad_request_is_refused_at_once(built, prompt, options, complaint):
    with pytest.raises(doccc.InputError, match=complaint):
        built.model.generate(prompt, **options)


def test_a_chat_follows_its_template(built):
    messages = [{"role": "system", "content": "{{ 1 }}"}, {"role": "user", "content": "<é>"}]
    ids = built.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = built.tokenizer.decode(greedy(built.reference, [ids], 10), skip_special_tokens=True)
    assert "".join(built.model.generate(messages, 10)) == expected


@pytest.mark.parametrize(
    ("text", "drops_spaces", "pieces"),
    [("a€😀 .", False, ["a", "€", "😀", " ", "."]), ("I 'm no .", True, ["I", "'m", " no", "."])],
)
def test_a_piece_waits_while_the_next_token_may_change_it(built, text, drops_spaces, pieces):
    tokenizer = Tokenizer(replace(built.model._prompts.language.text, drops_spaces=drops_spaces), CONTEXT)
    stream, tokens = tokenizer.stream_after(tokenizer.encode("é")), tokenizer.encode(text)
    assert [piece for token in tokens if (piece := stream.add(token, is_last=False))] == pieces


def test_a_tokenizer_that_adds_a_space_and_falls_back_on_bytes():
    signs = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    source = transformers.LlamaTokenizer(vocab={sign: n for n, sign in enumerate(signs)}, merges=[("▁", "a")])
    tokenizer = Tokenizer(TextRecord(source.backend_tokenizer.to_str(), "", {}), CONTEXT)
    assert [signs[token] for token in tokenizer.encode_more("a a")] == ["a", "▁a"]
    stream = tokenizer.stream_after(tokenizer.encode("😀😀"))
    assert stream.add(signs.index("<0xF0>"), is_last=True) == "\N{REPLACEMENT CHARACTER}"


def test_the_command_streams_text_and_then_prints_rates(built, monkeypatch):
    tokens = greedy(built.reference, [built.tokenizer.encode("Hello")], 9)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Hello".encode("utf-8-sig"))))
    for prompt in ("Hello", "-"):
        result = command("generate", built.path, prompt, "--max-tokens", 9)
        assert result.out == built.tokenizer.decode(tokens, skip_special_tokens=True) + "\n"
        assert re.fullmatch(r"prompt: 6 tokens in .*/s\ngenerated: 9 tokens in .*/s\n", result.err)
    assert "end of the context" in command("generate", built.path, "x" * 58).err
    assert command("generate", built.path, "x" * 60).status == 2


@pytest.mark.parametrize(("data", "complaint"), [(None, "is closed"), (b"caf\xe9 au", "not UTF-8 at byte 3")])
def test_unreadable_standard_input_is_refused(built, monkeypatch, data, complaint):
    monkeypatch.setattr("sys.stdin", data and io.TextIOWrapper(io.BytesIO(data)))
    result = command("generate", built.path, "-")
    assert (result.status, complaint in result.err) == (2, True)


def test_generating_needs_no_framework(built):
    program = (
        "import sys, doccc; list(doccc.load(sys.argv[1]).generate('Hi', 3, chat=True));"
        "assert not {'torch', 'transformers', 'onnx', 'doccc.compiler'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, built.path], check=True)


def test_the_examples_of_the_manual(built, monkeypatch, capsys):
    monkeypatch.chdir(built.path.parent)
    names = {"doccc": doccc}
    for example in re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/language.md").read_text(), re.S | re.M):
        exec(example, names)
    assert capsys.readouterr().out
    assert names["summary"] == "".join(built.model.generate("A long report. " * 3 + "In short,", 8))


def test_the_c_example(built, tmp_path):
    source, program = ROOT / "examples/generate.c", tmp_path / "generate"
    for file in (source, built.path, built.path.with_suffix(".h")):
        (tmp_path / file.name).symlink_to(file)
    command = re.search(r"cc generate\.c .*", source.read_text())[0]
    subprocess.run(f"{command} -std=c99 -Wall -Werror", shell=True, cwd=tmp_path, check=True)
    words = map(str, (10, built.reference.generation_config.eos_token_id, *PROMPT[:8]))
    printed = subprocess.run([program, *words], check=True, capture_output=True, text=True).stdout
    assert list(map(int, printed.split())) == greedy(built.reference, [PROMPT[:8]], 10)
    refused = subprocess.run([program, "10", "2", "Hello"], capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "token ids" in refused.stderr


def test_on_a_gpu_tokens_stay_on_the_device(cuda_device):
    reference = seeded("llama", num_hidden_layers=1)
    model = doccc.compile(reference, context=16, dims={"tokens": 1}, target="cuda", arch="sm_90a")
    assert list(model.generate(PROMPT[:2], 4)) == greedy(reference, [PROMPT[:2]], 4)
    assert list(model.generate(PROMPT[:2], 2, top_k=1)) == greedy(reference, [PROMPT[:2]], 2)
    if cuda_device:
        live, generation = cuda_device.live_objects(), model.generate(PROMPT[:1], 5)
        next(generation)
        before = [cuda_device.calls(name) for name in ("cuEventSync", "cuStreamSync", "cuMemcpyHtoD")]
        next(generation)
        after = [cuda_device.calls(name) for name in ("cuEventSync", "cuStreamSync", "cuMemcpyHtoD")]
        assert np.subtract(after, before).tolist() == [1, 0, 0]
        del generation
        assert cuda_device.live_objects() == live
