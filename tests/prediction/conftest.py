import numpy as np
import pytest
from PIL import Image

from jaxsocial.models import MODELS
from tests.extract.videos import write_video
from tests.prediction import ruler

GREY = np.full((48, 64, 3), 90, np.uint8)


@pytest.fixture(autouse=True, scope="module")
def registered():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(MODELS, "ruler", ruler.Ruler)
        yield


def trained(factory, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(MODELS, "ruler", ruler.Ruler)
        return ruler.train(factory.mktemp("ruler"), *arguments)


@pytest.fixture(scope="session")
def for_videos(tmp_path_factory):
    """Learned from clips of 10 frames, of which it saw two."""
    return trained(tmp_path_factory, [2, 7], ruler.GROUPS)


@pytest.fixture(scope="session")
def for_photos(tmp_path_factory):
    return trained(tmp_path_factory, [0], ["gap"])


@pytest.fixture
def photo(tmp_path):
    def write(name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(GREY).save(tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def walk(tmp_path):
    """A video of 10 frames a second, and its boxes: 3 stands at 8, and 9 walks a pixel a frame."""

    def write(frames, name="walk.mp4"):
        rows = [(name, n, who, x) for n in range(frames) for who, x in ((3, 8), (9, n))]
        video = write_video(tmp_path / name, [GREY] * frames)
        return video, ruler.write_boxes(tmp_path / "boxes.csv", rows)

    return write
