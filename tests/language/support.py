"""An interpreter for a language model's functions, a tiny tokenizer, and the reference."""

import numpy as np
import tokenizers
import torch
import transformers

from doccc.frontend.language import import_language_model
from doccc.ir.addressing import evaluate
from doccc.ir.interpreter import first_values, run
from doccc.options import ImportOptions, Options


class Interpreted:
    """It keeps their state, and holds each call to their conditions, as a library does."""

    def __init__(self, model, context, **choices):
        options = Options(importing=ImportOptions(context=context), **choices)
        self.programs, self.record = import_language_model(model, options, None)
        ports = [port for program in self.programs.values() for port in program.signature.state]
        self.state = {port.name: first_values(port) for port in ports}
        self.lengths = dict.fromkeys(self.state, 0)

    def __call__(self, function, given):
        program, given = self.programs[function], np.asarray(given)
        signature = program.signature
        caches = {port.name: port.growth for port in signature.state if port.growth}
        sizes = {growth.length: self.lengths[name] for name, growth in caches.items() if growth.length}
        sizes |= {dim: given.shape[1] for dim in signature.dims if dim not in sizes}
        assert all(condition.holds_at(sizes) for condition in signature.conditions)
        inputs = [given, *(self.state[port.name] for port in signature.state)]
        results = run(program, inputs, {dim.name: size for dim, size in sizes.items()})
        self.lengths |= {name: int(evaluate(growth.next, sizes)) for name, growth in caches.items()}
        return results


CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}\n"
    "{{ message.role }}: {% generation %}{{ message.content | tojson }}{% endgeneration %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def byte_tokenizer():
    """A token for each byte, after three special ones. A text starts with <s>."""
    signs = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({sign: n for n, sign in enumerate(signs)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=CHAT_TEMPLATE, **special
    )


def greedy(model, prompt, count, **options):
    """The new tokens that transformers gives."""
    steps = model.generate(
        torch.as_tensor(prompt),
        max_new_tokens=count,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    return steps.sequences[0, -len(steps.scores) :].tolist()
