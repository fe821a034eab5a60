"""The examples in docs/python.md and docs/c.md, as they are printed, on small models of the same shapes."""

import inspect
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import doccc
from doccc.codegen.toolchain import INCLUDE
from tests.frontend.support import onnx_runtime, parse

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)


def first_column(page):
    return set(
        re.findall(r"\w+", " ".join(re.findall(r"^\|(.*?)\|", (DOCS / page).read_text(), re.MULTILINE)))
    )


@pytest.fixture
def resnet(tmp_path, monkeypatch):
    """It lies in the current folder."""
    monkeypatch.chdir(tmp_path)
    model = parse("""(float[1, 3, 224, 224] image) => (float[1, 1000] logits) {
        pooled = GlobalMaxPool(image) features = Flatten(pooled) logits = Gemm(features, w, b)
    }""")
    weights = {"w": np.arange(3000).reshape(3, 1000) % 7, "b": np.arange(1000) + 1.5}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(a), n) for n, a in weights.items())
    onnx.save(model, "resnet.onnx")
    return model


@pytest.mark.usefixtures("cuda_device")
def test_the_python_examples(resnet):
    if "doccc" not in torch.compiler.list_backends():
        pytest.skip("the package is not installed, so torch.compile cannot find its entry point")
    image = np.random.default_rng(0).integers(0, 9, (1, 3, 224, 224)).astype(np.float32)
    module, example = torch.nn.Linear(3, 2).eval(), torch.ones(4, 3)
    names = {"image": image, "buffer": np.empty((1, 1000), np.float32), "proto": resnet}
    names |= {"torch": torch, "module": module, "example": example}
    (expected,) = onnx_runtime(resnet, [image])
    calls, torch_compile, onnx_backend = examples("python.md", "python")

    exec(calls, names)
    for logits in (names["logits"], names["outputs"]["logits"], names["buffer"]):
        np.testing.assert_allclose(logits, expected, 1e-3)
    assert sorted(path.name for path in Path().iterdir()) == ["resnet.h", "resnet.onnx", "resnet.so"]

    exec(torch_compile, names)
    with torch.no_grad():
        torch.testing.assert_close(names["fast"](example), module(example), rtol=0, atol=1e-2)

    exec(onnx_backend, names)
    np.testing.assert_array_equal(names["outputs"][0], expected)


def output_of_main():
    (command,) = examples("c.md", "sh")
    subprocess.run(command, shell=True, check=True)
    return subprocess.check_output(Path("main").absolute(), cwd="/", env={}, text=True)


@pytest.mark.usefixtures("resnet")
def test_the_c_program():
    doccc.compile("resnet.onnx", output="resnet.so")
    Path("main.c").write_text(examples("c.md", "c")[0])
    assert output_of_main() == "1.5\n"


def test_the_c_example_of_an_output_that_the_data_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse("(float[3, 10, 10] scores) => (picks) { found = NonZero(scores) picks = Transpose(found) }")
    doccc.compile(model, output="resnet.so", name="detector")
    _, example = examples("c.md", "c")
    Path("main.c").write_text(f"""#include <stdio.h>
        #include "resnet.h"
        int main(void) {{
          float scores[3][10][10] = {{[0][1][2] = 1, [2][9][4] = 1}};
          const void *inputs[] = {{scores}};
          detector_context *context;
          if (detector_create(&context, NULL)) return 1;
          {example}
          for (int i = 0; i < shape[0] * shape[1]; ++i) printf("%d ", (int)picks[i]);
        }}""")
    assert output_of_main() == "0 1 2 2 9 4 "


def test_the_tables_name_every_keyword_member_and_status(model):
    keywords = [
        p.name for p in inspect.signature(doccc.compile).parameters.values() if p.kind is p.KEYWORD_ONLY
    ]
    members = [name for name in dir(model) if not name.startswith("_")]
    assert {*keywords, *members} <= first_column("python.md")
    statuses = re.search(r"enum doccc_status {(.*?)}", (INCLUDE / "doccc/abi.h").read_text(), re.DOTALL)[1]
    assert set(re.findall(r"DOCCC_\w+", statuses)) - first_column("c.md") == {"DOCCC_OK"}
