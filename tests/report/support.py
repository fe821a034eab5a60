"""A small model whose work is known, with names that would be markup, and a reader of pages."""

from html.parser import HTMLParser
from types import SimpleNamespace

import onnx

from tests.passes.models import model_of
from tests.support.commands import cli

DEPTH, COLUMNS, LARGEST_BATCH = 32, 48, 64
HOSTILE = '</title></pre><script>alert("x")</script>\x1b[2J\n*/ $(id)'


def write_model(folder):
    """A layer at line 48 of model.py, and an unrelated map whose node has no stack trace."""
    model = model_of(
        f"""(float[n, {DEPTH}] x, float[100] z) => (float[n, {COLUMNS}] y, float[100] t)
        {{ [product] p = MatMul(x, w) [bias] y = Add(p, b) t = Tanh(z) }}""",
        w=(DEPTH, COLUMNS),
        b=(COLUMNS,),
    )
    product, bias, tanh = model.graph.node
    for node in (product, bias):
        trace = f'File "{folder}/model.py", line 48, in forward\n    return self.layer(x)'
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    tanh.name = HOSTILE
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


def build(folder, *words):
    result = cli("compile", write_model(folder), "-o", folder / "m.so", f"--dim=n=1..{LARGEST_BATCH}", *words)
    assert result.status == 0, result.err
    return SimpleNamespace(path=folder / "m.so", err=result.err)


def layer_work(batch):
    """Its operations and its bytes."""
    return batch * COLUMNS * (2 * DEPTH + 1), 4 * (batch * DEPTH + (DEPTH + 1 + batch) * COLUMNS)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]
