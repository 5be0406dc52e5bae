import numpy as np
import pytest
from PIL import Image

from jaxsocial.config.fields import apply
from jaxsocial.data.records import LabelGroup, Scene, Schema
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.sources.prepare import prepare
from jaxsocial.sources.videos import VideoOptions, list_clips

CLEAN = "path,label,start,end,split\na.mp4,NA,1.5,75,train\nv/b.mp4,007,,,validation\n"


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.fixture
def listed(tmp_path):
    touch(tmp_path, "a.mp4", "v/b.mp4", "c.mp4")

    def read(text, options=None):
        (tmp_path / "t.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return list_clips(tmp_path / "t.csv", apply(VideoOptions(), options or {}))

    return read


@pytest.fixture
def extractor(monkeypatch):
    """Stands in for the networks, and lists the configs that they were loaded with."""
    loaded = []

    class Extractor:
        def __init__(self, config):
            loaded.append(config)
            self.schema = lambda labels: Schema(labels, 0, 0, "bfloat16", config.to_json())

        @classmethod
        def for_dataset(cls, config, detects):
            return cls(config)

        def scenes(self, clips):
            none = np.zeros(0, np.int32)
            for clip in clips:
                size = Image.open(next(clip.path.iterdir())).size
                yield Scene(size, np.arange(2), none, np.zeros((0, 4)), none, none, none, none)

    monkeypatch.setattr("jaxsocial.extract.pipeline.Extractor", Extractor)
    return loaded


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").replace("75", "7.5E+01"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("1.5", "1,5"),
        "My videos, 2024\n\n" + CLEAN.replace("\n", ",\n,,,\n\n"),
        CLEAN.replace(",", " , ").replace("train", "Train").replace("validation", "VAL"),
        CLEAN.replace("path,label,start,end", "File Name,LABEL,Start (s),end_time"),
        CLEAN.replace("1.5,75", "0:01.5,0:01:15").replace("v/b", "v\\b"),
        CLEAN.replace("split", "split,notes").replace("train", 'train,"dark,\nblurred"'),
    ],
)
def test_a_table_as_people_save_it(listed, tmp_path, text):
    items, clips, groups = listed(text)
    assert groups == {"label": LabelGroup(("007", "NA"), multi=False)}
    assert [(i.name, i.split, i.group, i.labels) for i in items] == [
        ("a.mp4#t=1.5,75", "train", "", {"label": ("NA",)}),
        ("v/b.mp4", "validation", "", {"label": ("007",)}),
    ]
    assert [(c.path, c.start, c.end) for c in clips] == [
        (tmp_path / "a.mp4", 1.5, 75),
        (tmp_path / "v/b.mp4", None, None),
    ]


def test_own_column_names_and_class_order(listed):
    options = {"columns": {"path": "src", "label": "kind", "start": "none"}, "classes.kind": "z,a"}
    items, clips, groups = listed("src,kind,start_frame,who\na.mp4,a,5,x\n", options)
    assert groups == {"kind": LabelGroup(("z", "a"), False)}
    assert (items[0].name, clips[0].start) == ("a.mp4", None)


def test_a_column_for_each_class(listed):
    text = "path,warm,equal\na.mp4,1,0\nc.mp4,0,0\n"
    items, _, groups = listed(text, {"columns.label": "warm,equal"})
    assert groups == {"label": LabelGroup(("warm", "equal"), True)}
    assert [item.labels["label"] for item in items] == [("warm",), ()]


def test_segments_of_a_video_share_a_split_unless_told_apart(listed):
    rows = [f"{video},x,{t},{t + 1}" for video in ("a.mp4", "c.mp4", "v/b.mp4") for t in range(9)]
    items, clips, _ = listed("\n".join(["path,label,start,end", *rows, "v/../a.mp4,x,9,10"]))
    splits = {(clip.path.resolve(), item.split) for item, clip in zip(items, clips, strict=True)}
    assert len(splits) == len({split for _, split in splits}) == 3
    items, _, _ = listed("path,label,start,split,group\na.mp4,x,1,train,p\na.mp4,x,2,test,q\n")
    assert [item.split for item in items] == ["train", "test"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,label\na.mp4,x\n", "no header row"),
        ("path,label\n", "no rows"),
        ("path,label\na.mp4,café\n".encode("cp1252"), "CSV UTF-8"),
        ("path,notes\na.mp4,dark\n", "no label column"),
        ("path,mood,camera\na.mp4,x,y\n", "columns.label=mood,camera"),
        ("path,label,Label\na.mp4,x,y\n", "2 columns"),
        ("path,label,start_frame\na.mp4,x,3\n", "Is 'start_frame' the clips' first frame"),
        ("path,label\na.mp4,x,y\n", "line 2: The row has more cells"),
        ('path,label\na.mp4,"x\nc.mp4,y\n', "line 2: .*quote"),
        ("path,label\n\nabsent.mp4,x\n", "line 3: .*absent.mp4 does not exist"),
        ("path,label\n,x\n", "line 2: The path is empty"),
        ("path,label\na.mp4,x\nc.mp4,\n", "line 3: The clip has no label"),
        ("path,label\na.mp4,x\n./a.mp4,y\n", "line 3: The same clip as .*line 2"),
        ("path,label,start\na.mp4,x,-1\n", "line 2: The start '-1' must be seconds"),
        ("path;label;end\na.mp4;x;1,200\n", "1.200 or 1200"),
        ("path,label,start,end\na.mp4,x,3,2\n", "line 2: The end"),
        ("path,label,split\na.mp4,x,trian\n", "line 2: .*Did you mean 'train'"),
        ("path,label,split\na.mp4,x,train\nc.mp4,x,\n", "line 3: No split"),
        ("path,label,split\na.mp4,hug,train\nc.mp4,hugg,test\n", "line 3: .*mean 'hug'"),
        ("path,label,split,group\na.mp4,x,train,Al\nc.mp4,x,test,al\n", "line 3: Group.*line 2"),
        ("path,label,split,start\na.mp4,x,train,1\na.mp4,x,test,2\n", "Group 'a.mp4'"),
    ],
)
def test_mistakes_in_a_table(listed, text, message):
    with pytest.raises(UserError, match=message):
        listed(text)


def test_a_label_outside_the_listed_classes(listed):
    with pytest.raises(UserError, match=r"line 2: Unknown label 'kik'\. Did you mean 'kick'"):
        listed("path,label\na.mp4,kik\n", {"classes.label": "hug,kick"})


def test_a_folder_a_class(tmp_path):
    touch(tmp_path, "train/1.mp4", "bus/10.MOV", "bus/2/0.jpg", "bus/._2.mp4", "bus/a.txt", "x.md")
    items, _, groups = list_clips(tmp_path, VideoOptions())
    assert [item.name for item in items] == ["bus/2", "bus/10.MOV", "train/1.mp4"]
    assert groups["label"].names == ("bus", "train")


def test_folders_of_splits_above_the_classes(tmp_path):
    touch(tmp_path, "Train/hug/1.mp4", "Train/kick/1/0.png", "val/hug/2.avi")
    items, _, _ = list_clips(tmp_path, VideoOptions())
    want = [("train", "hug"), ("train", "kick"), ("validation", "hug")]
    assert [(item.split, *item.labels["label"]) for item in items] == want


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.mp4"], "in no class's folder"),
        (["hug/a.txt"], "holds no video"),
        (["hug/2020/a.mp4"], "not a folder of frames"),
        (["train/hug/a.mp4", "extra/hug/a.mp4"], "extra lies beside"),
    ],
)
def test_mistakes_in_folders(tmp_path, files, message):
    touch(tmp_path, *files)
    with pytest.raises(UserError, match=message):
        list_clips(tmp_path, VideoOptions())


def test_prepare_a_table_shaped_like_sriv(tmp_path, extractor):
    for width, name in enumerate("abc", 1):
        (tmp_path / name).mkdir()
        Image.new("RGB", (width, 9)).save(tmp_path / name / "0.png")
    (tmp_path / "t.csv").write_text(
        "video,Subjective,Objective,notes\n"
        "a,warm; equal,kin|work,dark\n"
        "b,,\"['work', 'KIN']\",\n"
        "c,warm,?,\n"
    )
    described = prepare("videos", tmp_path / "t.csv", tmp_path / "d", {"frames": "2", "test": 0})
    assert described["labels"] == {"subjective": ["equal", "warm"], "objective": ["kin", "work"]}
    assert described["extraction"]["frames"] == extractor[0].frames == 2
    got = [
        (s.size[0], {k: v.tolist() for k, v in s.labels.items()}) for s in Dataset(tmp_path / "d")
    ]
    assert got == [
        (1, {"subjective": [1, 1], "objective": [1, 1]}),
        (2, {"subjective": [0, 0], "objective": [1, 1]}),
        (3, {"subjective": [0, 1]}),
    ]


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("d", {}, "a.mp4: Cannot decode"),
        ("hug", {}, "exists"),
        ("d", {"classes": "a,b"}, "classes.label=a,b"),
        ("d", {"frame": 8}, "Did you mean 'frames'"),
        ("d", {"column.path": "x"}, "Did you mean 'columns.path'"),
    ],
)
def test_cheap_checks_come_before_the_networks(tmp_path, extractor, out, options, message):
    touch(tmp_path, "hug/a.mp4")
    (tmp_path / "hug/a.mp4").write_text("not a video")
    with pytest.raises(UserError, match=message):
        prepare("videos", tmp_path, tmp_path / out, options)
    assert not extractor
