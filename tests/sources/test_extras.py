import configparser
import re
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from jaxsocial.data.records import Schema, View
from jaxsocial.sources import films, multiview, video_views
from jaxsocial.sources.extras import EXTRAS, MissingExtra
from jaxsocial.sources.prepare import prepare

ARRAYS = {"x": np.arange(24.0).reshape(8, 3), "labels": np.arange(8) % 2}
MATLAB_73 = b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM"
FILES = {
    "set.arff": b"@relation r\n@attribute x numeric\n@attribute y {a,b}\n@data\n1,a\n2,b\n",
    "new.mat": MATLAB_73,
    "videos.csv": b"path,label\nmissing.mp4,hug\n",
    "samples.csv": b"text,genre\nA fox runs.,drama\nA hen hides.,comedy\n",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        Path(name).write_bytes(content)
    np.savez("set.npz", **ARRAYS)
    savemat("old.mat", ARRAYS)
    return tmp_path


@pytest.fixture
def bare(monkeypatch):
    for module in EXTRAS:
        monkeypatch.setitem(sys.modules, module, None)


def names_extra(extra):
    return pytest.raises(MissingExtra, match=re.escape(f'pip install ".[{extra}]"'))


@pytest.mark.parametrize(
    ("module", "format", "source", "options"),
    [
        ("cv2", "video_views", "videos.csv", {}),
        ("kaldi_native_fbank", "video_views", "videos.csv", {}),
        ("arff", "multiview", "set.arff", {}),
        ("h5py", "multiview", "new.mat", {}),
        ("tokenizers", "films", "samples.csv", {"clip": "no/weights"}),
        ("tokenizers", "multiview", "set.npz", {"label_vectors": "clip"}),
        ("tokenizers", "video_views", "videos.csv", {"label_vectors": "clip"}),
    ],
)
def test_prepare_names_a_missing_extra(folder, monkeypatch, module, format, source, options):
    monkeypatch.setitem(sys.modules, module, None)
    with names_extra(EXTRAS[module]):
        prepare(format, source, "out", options)
    assert not Path("out").exists()


def test_the_readers_of_predict_name_a_missing_extra(folder, bare):
    tabular = multiview.read(Path("set.npz"), {}).schema
    with names_extra("tables"):
        list(multiview.read_inputs(Path("new.mat"), tabular))
    tabular.tables["attributes"] = np.array([["x", ""]])
    with names_extra("tables"):
        list(multiview.read_inputs(Path("set.arff"), tabular))
    with names_extra("video-views"):
        list(video_views.read_inputs(Path("clip.mp4"), Schema({}, 0, 0, "bfloat16")))
    extraction = {"embedded": ["text"], "clip": "no/weights", "columns": {}, "separators": ","}
    texts = Schema({}, 0, 0, "float32", extraction, views={"text": View(2)})
    with names_extra("clip"):
        list(films.read_inputs(Path("samples.csv"), texts))


@pytest.mark.parametrize("source", ["set.npz", "old.mat"])
def test_arrays_need_no_extra(folder, bare, source):
    assert len(multiview.read(Path(source), {}).names) == 8


def test_own_text_embeddings_need_no_extra(folder, bare):
    np.save("texts.npy", np.eye(2))
    contents = films.read(Path("samples.csv"), {"text_embeddings": "texts.npy"})
    assert len(list(contents.entries([0, 1]))) == 2


def test_every_format_imports_without_the_extras():
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({list(EXTRAS)}));"
        "from jaxsocial.sources import FORMATS, import_format; list(map(import_format, FORMATS))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_each_extra_installs_its_libraries_and_the_core_does_not():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    extras, distributions = setup["options.extras_require"], packages_distributions()
    for module, extra in EXTRAS.items():
        names = {name.replace("_", "-") for name in distributions[module]}
        for key in (extra, "all", "dev"):
            assert names & set(extras[key].split()), (module, key)
        assert not names & set(setup["options"]["install_requires"].split())
