import threading

import huggingface_hub
import pytest
import torch
import transformers

from models.harness.accuracy import draw_samples
from models.harness.export import MODEL_NAMES
from models.zoo import networks
from models.zoo.spellings import spellings_of


@pytest.fixture
def silent_hub(monkeypatch):
    """A hub that never answers, and an empty cache."""
    finished = threading.Event()
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda _: finished.wait())
    monkeypatch.setattr(networks, "HUB_PATIENCE_SECONDS", 0.01)
    yield
    finished.set()


def test_the_scripts_know_every_model():
    assert tuple(networks.MODELS) == MODEL_NAMES


def test_without_a_network_weights_are_seeded_and_that_is_said(silent_hub, capsys):
    network, _ = networks.resnet18()
    assert network.weights == networks.SEEDED
    assert "using seeded weights" in capsys.readouterr().err
    first, second = (torch.from_numpy(sample.output) for sample in draw_samples(network, batch=1))
    assert (first - second).norm() > 0.2 * first.norm()


def test_seeded_weights_do_not_depend_on_the_batch(silent_hub):
    (one, _), (two, (images,)) = networks.resnet18(1), networks.resnet18(2)
    assert images.shape == (2, 3, 224, 224)
    torch.testing.assert_close(one.state_dict(), two.state_dict())


def test_a_model_that_ignores_its_input_is_refused():
    class Deaf(networks.ResNet18):
        def forward(self, image):
            return 1 + 0.01 * image.mean((2, 3))

    with pytest.raises(ValueError, match="too weak a check"):
        draw_samples(Deaf(), batch=1)


@pytest.mark.parametrize("name", ["vit", "bert"])
def test_the_peers_spelling_is_the_same_network(name):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    if name == "vit":
        model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes))
        network = networks.ImageLogits(model, side=32)
    else:
        model = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
        network = networks.TextEncoder(model, vocabulary=100)
    inputs = network.draw_inputs(batch=3)
    networks.seed_weights(network.eval().requires_grad_(False), inputs)
    torch.testing.assert_close(spellings_of(name, network)["joined"](*inputs), network(*inputs))
