"""llama.cpp as a peer on the CPU, for checkpoints of Llama's architecture.

It needs gguf and llama-cpp-python. pip builds the latter from source, for the instructions of this very CPU.
All its settings are its defaults, which include flash attention and a cache in float16.
"""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}


@llama.llama_log_callback
def _silence(level: int, text: bytes, data: object) -> None:
    pass


def write_gguf(model: Any, path: Path) -> None:
    """In float16. It holds no vocabulary, since the benchmark passes token ids."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates the halves of a head against each other, and llama.cpp neighbours.
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        stored = weight.astype(np.float16) if weight.ndim == 2 else weight
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def build(model: Any, weights: str, path: Path) -> None:
    """llama.cpp's own quantizer writes the file. Its Q4_0 keeps a head in 6 or 8 bits."""
    llama.llama_log_set(_silence, ctypes.c_void_p())
    whole, options = path.with_suffix(".f16"), llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{FORMATS[weights]}")
    write_gguf(model, whole)
    status = llama.llama_model_quantize(bytes(whole), bytes(path), options)
    whole.unlink()
    if status:
        raise RuntimeError(f"llama.cpp could not write {path}")


class LlamaCpp:
    def __init__(self, path: Path, context: int, threads: int) -> None:
        llama.llama_log_set(_silence, ctypes.c_void_p())
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = context, threads, threads
        self._context = llama.llama_init_from_model(model, options)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._marked = 0

    def restart(self, ids: Sequence[int]) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        if ids:
            self.feed(ids)
        self._marked = len(ids)

    def rewind(self) -> None:
        llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), 0, self._marked, -1)

    def feed(self, ids: Sequence[int]) -> NDArray[np.float32]:
        tokens = (llama.llama_token * len(ids))(*ids)
        if status := llama.llama_decode(self._context, llama.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError(f"llama_decode failed with {status}")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, -1), (self._vocabulary,))
