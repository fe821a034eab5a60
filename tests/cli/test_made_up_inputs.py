"""The inputs that commands make up are varied, and never make a model fault."""

import numpy as np
import torch

import doccc
from doccc.analysis.input_values import valid_values
from doccc.cli.inputs import sample_inputs
from doccc.frontend import import_model
from doccc.options import ImportOptions
from doccc.runtime.metadata import read_metadata
from tests.control.test_engines import CHASE
from tests.passes.models import model_of
from tests.runtime import faults

ROLES = model_of(
    """(int64[2, 300] ids, int32[2, 300] attention_mask, bool[2, 300] keep, int64[300] shifted,
        int64[300] lengths, uint8[3000] pixels, int8[3000] signed, int8[3000] by, uint8[300] code,
        int64[300] free, int64[9] only)
        => (words, masked, moved, inside, image, quotient, decoded, doubled, single)
        <int64 three = {3}, int64 zero = {0}, int64 one = {1}, int64 twelve = {12}, int64[1] last = {1}> {
        long = Gather(table, ids)  short = Gather(small, ids)  words = Add(long, short)
        weights = Cast <to = 1> (attention_mask)  masked = Where(keep, weights, words)
        next = Add(shifted, three)  moved = Gather(table, next)
        positions = Range(zero, twelve, one)  ends = Unsqueeze(lengths, last)  inside = Less(positions, ends)
        image = Cast <to = 1> (pixels)
        quotient = Div(signed, by)
        row = Cast <to = 7> (code)  decoded = Gather(small, row)
        doubled = Add(free, free)
        single = Gather(unit, only)
    }""",
    table=(30,),
    small=(20,),
    unit=(1,),
)


def values_of(model, examples=None, *sizes, **options):
    return valid_values(import_model(model, examples, ImportOptions(**options)), *sizes)


def test_each_input_is_drawn_over_all_that_its_uses_allow(cli):
    with doccc.compile(ROLES, output="roles.so") as model:
        signature = read_metadata(model.path).signature
        inputs = dict(zip((t.name for t in model.inputs), sample_inputs(signature, {}), strict=True))
    assert {name: (int(x.min()), int(x.max())) for name, x in inputs.items()} == {
        "ids": (0, 19),
        "attention_mask": (0, 1),
        "keep": (0, 1),
        "shifted": (0, 26),
        "lengths": (1, 12),
        "pixels": (0, 255),
        "signed": (-128, 127),
        "by": (1, 127),
        "code": (0, 19),
        "free": (1, 8),
        "only": (0, 0),
    }
    assert inputs["attention_mask"][:, 0].all()
    assert cli("run", "roles.so").status == 0


def test_every_kind_of_index_stays_within_its_table():
    values = values_of(faults.MODEL, None, {"rows": 4, "n": 5}, dims=faults.DIMS)
    rows = {"narrow": 9, "open": 4}
    assert {name: values[name] for name in faults.INDICES} == {
        name: (0, rows.get(name, faults.ROWS) - 1) for name in faults.INDICES
    }
    assert all(values[name][0] == 1 < values[name][1] for name in faults.DIVISORS)


def test_the_keys_of_a_sort_are_varied():
    text = "(int64[300] x) => (y, at) <int64[1] k = {200}> { y, at = TopK(x, k) }"
    assert values_of(model_of(text)) == {"x": (1, 8)}


def test_what_cannot_be_proved_valid_is_not_varied():
    assert values_of(CHASE) == {"links": (0, 0), "start": (0, 0)}
    text = "(int64[4] x, int64[4] y) => (z) { a = NonZero(x)  b = NonZero(y)  z = Add(a, b) }"
    assert all(low > 0 for low, _ in values_of(model_of(text)).values())


def test_a_pytorch_models_embeddings_bags_and_classes_are_valid(cli):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.bags = torch.nn.Embedding(50, 4), torch.nn.EmbeddingBag(11, 4)

        def forward(self, ids, items, offsets, labels):
            return self.words(ids), self.bags(items, offsets), torch.nn.functional.one_hot(labels, 6)

    examples = tuple(torch.zeros(size, dtype=torch.int64) for size in (40, 30, 5, 20))
    torch.export.save(torch.export.export(Model(), examples), "model.pt2")
    with doccc.compile("model.pt2", output="model.so") as model:
        signature = read_metadata(model.path).signature
    values = signature.valid_values
    assert (values["ids"], values["items"], values["labels"]) == ((0, 49), (0, 10), (0, 5))
    assert np.unique(sample_inputs(signature, {})[2]).size > 2
    assert cli("check", "model.so", "model.pt2").status == 0
