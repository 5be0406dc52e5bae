import numpy as np
import pytest
from PIL import Image

from jaxsocial.errors import UserError
from jaxsocial.sources.public.volleyball import ACTIONS, ACTIVITIES, GROUPS, TRACKS, read

LINE = "100.jpg r-pass 900 300 50 150 digging 200 310 40 120 standing\n"
BOXES = {"pixels": False}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def entries(source, **options):
    _, names, some, *_ = read(source, BOXES | options)
    return {entry.name: entry for entry in some(range(len(names)))}


def actions(scene):
    return [ACTIONS[n] for n in scene.labels["action"] if n >= 0]


def activity(scene):
    return ACTIVITIES[scene.labels["activity"].argmax()]


@pytest.fixture
def official(tmp_path):
    """Three videos with the same frame number. The first has tracks of three players."""
    for video in (1, 2, 4):
        write(tmp_path / f"videos/{video}/annotations.txt", LINE)
    rows = [
        f"{player} {x + f} 305 {x + f + 45} 440 {100 + f} {int(f == 9 or (player, f) == (1, -10))} "
        f"0 1 {action} \n"
        for player, (x, action) in enumerate([(905, "waiting"), (600, "moving"), (195, "falling")])
        for f in range(-10, 10)
    ]
    write(tmp_path / TRACKS / "1/100/100.txt", "".join(rows))
    return tmp_path


def test_key_frames_have_official_splits_sizes_and_people_from_left_to_right(official, caplog):
    clips = entries(official)
    facts = [(e.name, e.split, e.group, e.scene.size) for e in clips.values()]
    assert facts == [
        ("1/100", "train", "1", (1280, 720)),
        ("2/100", "validation", "2", (1920, 1080)),
        ("4/100", "test", "4", (1280, 720)),
    ]
    scene = clips["4/100"].scene
    assert scene.boxes.tolist() == [[200, 310, 240, 430], [900, 300, 950, 450]]
    assert (actions(scene), activity(scene)) == (["standing", "digging"], "r_pass")
    assert scene.track.tolist() == [0, 1]
    assert "2 of 3 clips have no tracks" in caplog.text


@pytest.mark.parametrize("inside", ["", "videos"])
def test_tracks_take_the_listed_actions_by_overlap_and_keep_their_last_frame(official, inside):
    scene = entries(official / inside)["1/100"].scene
    assert scene.source_frames.tolist() == [90, 100, 109]
    assert scene.frame.tolist() == [0, 0, 1, 1, 1, 2, 2, 2]
    assert scene.track.tolist() == [0, 1, 0, 2, 1, 0, 2, 1]
    assert scene.boxes[scene.track == 1, 0].tolist() == [895, 905, 914]
    assert actions(scene) == ["standing", "moving", "digging"]


def test_corrected_labels_replace_the_original_ones(official, tmp_path_factory):
    other = tmp_path_factory.mktemp("corrected")
    for video in (1, 2):
        text = LINE.replace("r-pass", "L_SET").replace("digging", "setting")
        write(other / f"{video}/annotations_corrected.txt", text)
    with pytest.raises(UserError, match="no labels of video 4"):
        entries(official, corrected=other)
    write(other / "4/annotations_corrected.txt", LINE)
    scene = entries(official, corrected=other)["1/100"].scene
    assert (activity(scene), actions(scene)[-1], scene.num_frames) == ("l_set", "setting", 3)
    assert activity(entries(other)["2/100"].scene) == "l_set"


def test_a_mirror_swaps_sides_and_keeps_plays():
    swapped = [name.translate(str.maketrans("lr", "rl")) for name in ACTIVITIES]
    assert list(GROUPS["activity"].mirrored) == swapped


def test_missing_images_are_refused_unless_skipping_is_asked_for(official, caplog):
    (official / "videos/4/100").mkdir()
    Image.new("RGB", (128, 72)).save(official / "videos/4/100/100.jpg")
    frames = {"keep_frames": True, "image_size": (64, 36)}
    with pytest.raises(UserError, match=r"90\.jpg does not exist: 2 of 3 clips.*skip_missing"):
        entries(official, **frames)
    [clip] = entries(official, skip_missing=True, **frames).values()
    assert (clip.name, len(clip.scene.images)) == ("4/100", 1)
    assert "2 of 3 clips lack an image" in caplog.text


@pytest.mark.parametrize(
    "text, message",
    [
        (LINE + LINE, "line 2: Frame 100 is listed twice"),
        (LINE.replace("r-pass", "r-pas"), "line 1: Unknown activity 'r-pas'"),
        (LINE.replace(" standing", ""), "line 1: Expected"),
        (LINE.replace("900 300 50 150 digging", "digging 900 300 50 150"), "'digging', must be"),
        (LINE.replace(" 50 ", " -50 "), "ends before it starts"),
        (LINE.replace("900", "nan"), "'nan', must be a plain number"),
        ("", "has no annotations"),
    ],
)
def test_a_bad_line_is_named(tmp_path, text, message):
    write(tmp_path / "0/annotations.txt", text)
    with pytest.raises(UserError, match=message):
        entries(tmp_path)


def test_the_published_files(real_data):
    clips = entries(real_data / "volleyball/reannotations").values()
    assert (len(clips), sum(e.split == "test" for e in clips)) == (4821, 1332)
    for clip in clips:
        assert np.median(clip.scene.boxes[:, 2:] / clip.scene.size, axis=0).max() < 1
    sample = entries(real_data / "volleyball/sample")
    assert np.bincount(sample["7/38025"].scene.frame)[1:].tolist() == [12, 12]
