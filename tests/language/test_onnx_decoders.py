"""Decoders as optimum and ONNX Runtime's GenAI builder write them, against ONNX Runtime."""

import json

import numpy as np
import onnx
import pytest
import tokenizers

import doccc
from doccc.errors import InputError
from doccc.runtime.metadata import read_metadata
from tests.frontend.support import onnx_runtime, parse
from tests.language.support import Interpreted
from tests.quantization.support import error_of

STATE = {"present.*": "past_key_values.*"}
PROMPT = [5, 9, 31, 3, 1]
PORTS = """(int64[batch, new] input_ids, int64[batch, {total}] attention_mask, {more}
    float[batch, 2, past, {size}] "past_key_values.0.key",
    float[batch, 2, past, {size}] "past_key_values.0.value")
    => (float[batch, new, 32] logits,
    float[batch, 2, n, {size}] "present.0.key", float[batch, 2, n, {size}] "present.0.value")"""

GENAI = """{
    one = Constant<value=int64[1] {1}>()  count = ReduceSum<keepdims=0>(attention_mask, one)
    last = Sub(count, one)  seqlens_k = Cast<to=6>(last)
    shape = Shape(attention_mask)  second = Constant<value=int64 {1}>()
    length = Gather(shape, second)  total = Cast<to=6>(length)
    x = Gather(table, input_ids)  qkv = MatMul(x, w)
    y, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention<
        num_heads=4, kv_num_heads=2, do_rotary=1, local_window_size=7>
        (qkv, , , "past_key_values.0.key", "past_key_values.0.value", seqlens_k, total, cosines, sines)
    logits = com.microsoft.MatMulNBits<K=64, N=32, bits=4, block_size=32>(y, codes, scales)
}"""

# With {at} as a suffix, the names differ between the branches of a merged file.
HEADS = """
    x{at} = Gather(table, input_ids)  p{at} = Gather(table, position_ids)  h{at} = Add(x{at}, p{at})
    split{at} = Constant<value=int64[4] {{0, 0, 2, 16}}>()  r{at} = Reshape(h{at}, split{at})
    q{at} = Transpose<perm=[0, 2, 1, 3]>(r{at})  v{at} = Tanh(q{at})
    {caches}
    t{at} = Transpose<perm=[0, 1, 3, 2]>({keys})  s{at} = MatMul(q{at}, t{at})
    m{at} = Where(shown, s{at}, lowest)  a{at} = Softmax(m{at})  o{at} = MatMul(a{at}, {values})
    u{at} = Transpose<perm=[0, 2, 1, 3]>(o{at})  join{at} = Constant<value=int64[3] {{0, 0, 32}}>()
    y{at} = Reshape(u{at}, join{at})  logits{at} = MatMul(y{at}, head)"""
MASK = """
    zero = Constant<value=int64 {0}>()  one = Constant<value=int64 {1}>()
    lowest = Constant<value=float {-1e30}>()
    shape = Shape(attention_mask)  total = Gather(shape, one)  places = Range(zero, total, one)
    axes = Constant<value=int64[2] {1, 3}>()  own = Unsqueeze(position_ids, axes)
    earlier = LessOrEqual(places, own)
    wide = Constant<value=int64[2] {1, 2}>()  mask = Unsqueeze(attention_mask, wide)  given = Cast<to=9>(mask)
    shown = And(earlier, given)"""


def heads(at, keys, values, has_past):
    if has_past:
        caches = f'{keys} = Concat<axis=2>("past_key_values.0.key", q{at})  '
        caches += f'{values} = Concat<axis=2>("past_key_values.0.value", v{at})'
    else:
        caches = f"{keys} = Identity(q{at})  {values} = Identity(v{at})"
    return HEADS.format(at=at, caches=caches, keys=keys, values=values)


def text_of(kind):
    if kind == "genai":
        return PORTS.format(total="total", more="", size="size") + GENAI
    more = "int64[batch, new] position_ids," + " bool[1] use_cache_branch," * (kind == "merged")
    ports = PORTS.format(total='"past + new"', more=more, size=16)
    presents = '"present.0.key"', '"present.0.value"'
    if kind == "optimum":
        return f"{ports} {{ {MASK} {heads('', *presents, True)} }}"
    arms = (
        f"arm{n} () => (logits{n}, keys{n}, values{n}) {{ {heads(n, f'keys{n}', f'values{n}', n)} }}"
        for n in (1, 0)
    )
    branch = "If<then_branch={}, else_branch={}>(use_cache_branch)".format(*arms)
    return f"{ports} {{ {MASK} logits, {', '.join(presents)} = {branch} }}"


def decoder(kind, text=None):
    model, random = parse(text or text_of(kind), domain="com.microsoft"), np.random.default_rng(0)
    angles = np.arange(32)[:, None] * 0.7 ** np.arange(8)
    shapes = {"table": (32, 32), "w": (32, 128), "head": (32, 32), "scales": (64,)}
    weights = {name: random.standard_normal(shape) / 2 for name, shape in shapes.items()}
    weights |= {"cosines": np.cos(angles), "sines": np.sin(angles)}
    arrays = {name: array.astype(np.float32) for name, array in weights.items()}
    arrays["codes"] = random.integers(0, 256, (32, 2, 16), np.uint8)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items())
    return model


def steps(model, prompts, mask, count):
    """ONNX Runtime's greedy decoding: each step's inputs besides the caches, and its logits."""
    ids, past = np.array(prompts), [np.zeros((len(prompts), 2, 0, 16), np.float32)] * 2
    mask, names = np.array(mask), [value.name for value in model.graph.input][:-2]
    for step in range(count):
        positions = np.arange(past[0].shape[2], mask.shape[1])[None]
        values = ids, mask, positions, np.array([step > 0])
        logits, *past = onnx_runtime(model, [*values[: len(names)], *past])
        yield dict(zip(names, values, strict=False)), logits
        ids, mask = logits[:, -1:].argmax(2), np.pad(mask, [(0, 0), (0, 1)], constant_values=1)


def kinds_of(model):
    return [region["kind"] for region in model.report["regions"]]


@pytest.mark.parametrize("kind", ["optimum", "merged", "genai"])
def test_the_cache_is_state_that_attention_reads(kind):
    source, dims = decoder(kind), {"batch": 1, "new": (1, 8), "past": (0, 2000)}
    prompts, mask = [PROMPT], [[1] * 5]
    if kind == "genai":
        dims |= {"batch": 2, "total": (1, 9), "size": 16}
        prompts, mask = [PROMPT, PROMPT[::-1]], [[1] * 5, [1, 1, 1, 0, 0]]
    model = doccc.compile(source, dims=dims, state=STATE)

    for inputs, logits in steps(source, prompts, mask, 12):
        is_token = inputs["attention_mask"][:, -logits.shape[1] :] == 1
        np.testing.assert_allclose(model(**inputs)[is_token], logits[is_token], atol=2e-4)
    assert kinds_of(model).count("attention") == 1 + (kind == "merged")
    assert not any(remark["message"].startswith("copies") for remark in model.report["remarks"])
    if kind != "merged":  # which joins the old rows and the new ones for its attention
        others = (region for region in model.report["regions"] if region["kind"] != "attention")
        assert max(region["bytes"] for region in others) < 2000 * 2 * 16 * 4
    if kind == "merged":
        with pytest.raises(InputError, match="check"):
            model(
                **inputs
                | {"attention_mask": np.ones((1, 17), np.int64), "use_cache_branch": np.array([False])}
            )


@pytest.mark.parametrize("kind", ["merged", "genai"])
def test_a_decoder_generates(kind, tmp_path):
    source = decoder(kind)
    wanted = [logits[0, -1].argmax() for _, logits in steps(source, [PROMPT], [[1] * 5], 9)]
    for node in (node for node in source.graph.node if node.op_type == "GroupQueryAttention"):
        node.attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
        with pytest.raises(InputError, match=r"holds only a window\. Give --context"):
            doccc.compile(source, dims={"batch": 1, "new": 1, "past": 3, "total": 4, "size": 16})
    onnx.save(source, tmp_path / "model.onnx")
    settings = {"context_length": 16, "decoder": {"head_size": 16}, "eos_token_id": 99}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": settings}))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(32)}, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = doccc.compile(tmp_path) if kind == "genai" else doccc.compile(tmp_path / "model.onnx", context=14)

    text = "".join(model.generate(" ".join(map(str, PROMPT)), max_new_tokens=9))
    assert list(map(int, text.split())) == wanted
    assert {cache.shape[2] for cache in read_metadata(model.path).signature.state} == {
        16 if kind == "genai" else 14
    }
    heads = [r for r in model.report["regions"] if r["kind"] == "contraction" and "logits" in str(r["nodes"])]
    assert max(region["flops"] for region in heads) < 10_000  # for one token


def test_a_decoder_in_halves_follows_float32_at_every_step(tmp_path):
    """Both are fed the same tokens, since a near tie would part their greedy choices."""
    source, halves = decoder("genai"), decoder("genai", text_of("genai").replace("float[", "float16["))
    for wide, narrow in zip(source.graph.initializer, halves.graph.initializer, strict=True):
        if (array := onnx.numpy_helper.to_array(wide)).dtype == np.float32:
            narrow.CopyFrom(onnx.numpy_helper.from_array(array.astype(np.float16), wide.name))
            wide.raw_data = array.astype(np.float16).astype(np.float32).tobytes()
    onnx.save(halves, tmp_path / "model.onnx")
    (tmp_path / "genai_config.json").write_text('{"model": {"decoder": {"head_size": 16}}}')
    model = doccc.compile(tmp_path, context=32)
    for inputs, logits in steps(source, [PROMPT], [[1] * 5], 28):
        assert error_of(model(inputs["input_ids"]), logits[:, -1]) < 8 * np.finfo(np.float16).eps


@pytest.mark.parametrize(
    "is_long",
    [
        "Greater(length, limit)",
        "GreaterOrEqual(farthest, limit)  farthest = ReduceMax<keepdims=0>(position_ids)",
    ],
)
def test_rotary_tables_that_change_with_the_length_bound_the_context(tmp_path, is_long):
    choice = f"""limit = Constant<value=int64 {{9}}>()  is_long = {is_long}
        turns = If<then_branch=long () => (back) {{ back = Neg(sines) }},
            else_branch=short () => (same) {{ same = Identity(sines) }}>(is_long)"""
    body = GENAI.replace("cosines, sines)", f"cosines, turns)  {choice}")
    ports = PORTS.format(total="total", more="int64[batch, new] position_ids,", size=16)
    source = decoder("genai", ports + body)
    onnx.save(source, tmp_path / "model.onnx")
    with pytest.raises(InputError, match="give --context 9 or less"):
        doccc.compile(tmp_path, context=10)

    functions = Interpreted(tmp_path, None)
    assert functions.record.context == 9
    for inputs, logits in steps(source, [PROMPT], [[1] * 5], 5):
        np.testing.assert_allclose(functions("decode", inputs["input_ids"])[0], logits[:, -1], atol=2e-4)


def test_longrope_in_the_settings_bounds_the_context(tmp_path):
    onnx.save(decoder("optimum"), tmp_path / "model.onnx")
    settings = {"original_max_position_embeddings": 9, "rope_scaling": {"type": "su", "long_factor": [2.0]}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="give --context 9 or less"):
        doccc.compile(tmp_path, context=10)


def test_a_file_that_cannot_generate_is_refused(tmp_path):
    source, path = decoder("optimum"), tmp_path / "model.onnx"
    with pytest.raises(InputError, match=r"leaves 'batch', .* give only --context N"):
        doccc.compile(source)
    source.graph.input[2].name = "encoder_hidden_states"
    onnx.save(source, path)
    with pytest.raises(InputError, match="no values for 'encoder_hidden_states'"):
        doccc.compile(path, context=8)
    (tmp_path / "config.json").write_text('{"n_positions": 4.0}')
    with pytest.raises(InputError, match="has 4 positions"):
        doccc.compile(path, context=8)


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("tokenizer.json", "{}", "tokenizer.json is damaged"),
        ("genai_config.json", '{"model": []}', "genai_config.json is damaged"),
        ("config.json", '{"eos_token_id": "</s>"}', "must be token ids"),
    ],
)
def test_damaged_settings_are_refused_before_the_build(tmp_path, name, text, complaint):
    onnx.save(decoder("optimum"), tmp_path / "model.onnx")
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=complaint):
        doccc.compile(tmp_path)


@pytest.mark.parametrize("current", [".", "onnx"])
def test_the_settings_lie_above_a_folder_called_onnx(tmp_path, monkeypatch, current):
    """The model is a link, as in the hub's cache. The settings start with a byte order mark."""
    folder = tmp_path / "snapshots/main"
    (folder / "onnx").mkdir(parents=True)
    onnx.save(decoder("optimum"), tmp_path / "blob")
    (folder / "onnx/model.onnx").symlink_to(tmp_path / "blob")
    (folder / "config.json").write_text('{"n_positions": 4}', encoding="utf-8-sig")
    monkeypatch.chdir(folder / current)
    with pytest.raises(InputError, match="has 4 positions"):
        doccc.compile("model.onnx" if current == "onnx" else "onnx/model.onnx", context=8)


def test_the_merged_decoder_of_a_translator_cannot_have_state():
    source = decoder("merged")
    source.graph.input[-1].name = "past_key_values.0.encoder.value"
    dims = {"batch": 1, "new": 1, "past": (0, 9)}
    with pytest.raises(InputError, match=r"as two functions: start=decoder_model\.onnx"):
        doccc.compile(source, dims=dims, state={"present.0.value": "past_key_values.0.encoder.value"})
