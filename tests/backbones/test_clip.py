"""CLIP's towers, tokenizer and preprocessing against open_clip, in float32."""

import jax
import numpy as np
import pytest
from PIL import Image

from jaxsocial.backbones.clip import read_clip
from jaxsocial.backbones.weights import TorchWeights, find_file
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip
from jaxsocial.sources.films.embedder import Embedder, centre_square

torch = pytest.importorskip("torch")
open_clip = pytest.importorskip("open_clip")

HUB = "timm/resnet50_clip.openai"


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_close(got, expected):
    assert expected.std() > 0.01
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=0)


def test_random_towers_match():
    vision = {"layers": (1, 2, 1, 1), "width": 4, "image_size": 64}
    text = {"context_length": 9, "vocab_size": 30, "width": 128, "heads": 2, "layers": 2}
    model = open_clip.CLIP(16, vision, text, quick_gelu=True).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:  # far from the identity, so that a wrong norm shows
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.2, 0.2)))
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    (image, of_image), (words, of_words) = read_clip(TorchWeights("random", tensors, {}))

    pixels = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)
    transform = open_clip.image_transform(64, is_train=False)
    expected = model.encode_image(torch.stack([transform(Image.fromarray(p)) for p in pixels]))
    assert_close(jax.jit(image.apply)({"params": of_image}, pixels), expected)

    tokens = np.array([[28, 3, 7, 5, 29, 0, 0, 0, 0], [28, 9, 29, 0, 0, 0, 0, 0, 0]])
    expected = model.encode_text(torch.tensor(tokens))
    assert_close(jax.jit(words.apply)({"params": of_words}, tokens[:, :5]), expected)


@pytest.mark.parametrize("size", [(301, 450), (640, 359), (224, 224), (50, 21)])
def test_the_square_is_open_clips(size):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    resize, crop, *_ = open_clip.image_transform(224, is_train=False).transforms
    expected = np.asarray(crop(resize(Image.fromarray(pixels))))
    np.testing.assert_array_equal(centre_square(pixels, 224), expected)


def test_other_weights_are_refused():
    with pytest.raises(UserError, match="not a CLIP with a ResNet"):
        read_clip(TorchWeights("vit", {"visual.proj": np.zeros(1)}, {}))


def test_the_published_model_matches(real_data):
    file = str(find_file(HUB, "open_clip_model.safetensors"))
    model, _, transform = open_clip.create_model_and_transforms("RN50-quickgelu", file)
    clip, model = Embedder(HUB), model.eval()
    posters = sorted((real_data / "films" / "posters_2015").iterdir())[:2]
    expected = model.encode_image(torch.stack([transform(Image.open(p)) for p in posters]))
    assert_close(np.concatenate(clip.pictures([*map(Clip, posters)], 8)), expected)

    texts = ["A thief's last job,  in 1962!", "宫廷里的一场较量", "Amélie runs. " * 40]
    expected = model.encode_text(open_clip.get_tokenizer("RN50")(texts))
    assert_close(np.concatenate(clip.texts(texts)), expected)
