import numpy as np
import pytest

from jaxsocial.errors import UserError
from jaxsocial.sources.public.collective import annotation_files, read, read_sequence

# frame x1 y1 x2 y2 action social_activity track group
ROWS = np.array(
    [
        [1, 400, 100, 450, 250, 5, 4, 8, 1],
        [1, 100, 100, 150, 250, 2, 1, 3, 2],
        [1, -20, 100, 30, 250, 1, 0, 5, 3],
        [11, 430, 100, 480, 250, 2, 1, 8, 1],
        [11, 160, 100, 210, 250, 2, 1, 3, 2],
        [21, 220, 100, 270, 250, 1, 0, 3, 2],
        [41, 100, 100, 150, 250, 3, 2, 3, 2],
        [41, 300, 100, 350, 250, 3, 2, 3, 2],
    ]
)


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, rows, "%d", "\t", "\r\n")


def prepared(source, **options):
    schema, names, some, *_ = read(source, {"pixels": False, "window": 3} | options)
    return schema.labels, {entry.name: entry for entry in some(range(len(names)))}


def labels(groups, scene):
    activity = scene.labels.get("activity")
    actions = [groups["action"].names[n] for n in scene.labels["action"] if n >= 0]
    return None if activity is None else groups["activity"].names[activity.argmax()], actions


def inputs(clips):
    scenes = [clip.scene for clip in clips.values()]
    return [(s.frame.tolist(), s.boxes.tolist(), s.track.tolist()) for s in scenes]


@pytest.fixture
def social(tmp_path):
    write(tmp_path / "social/1_annotations.txt", ROWS)
    return tmp_path / "social"


def test_a_window_is_labelled_by_its_middle_frame_alone(social):
    write(social / "15_annotations.txt", ROWS[:1])
    groups, clips = prepared(social)
    assert [labels(groups, clip.scene) for clip in clips.values()] == [
        ("walking", ["none", "crossing", "walking"]),  # of a tie, the first in the file
        ("crossing", ["crossing", "crossing"]),
        (None, ["none"]),
        ("waiting", ["waiting", "waiting"]),
        ("walking", ["walking"]),
    ]
    first, last = clips["seq01/1"], clips["seq15/1"]
    assert (first.split, first.group, first.scene.size) == ("train", "1", (720, 480))
    assert (last.split, last.group, last.scene.size) == ("test", "15", (800, 450))
    assert first.scene.frame.tolist() == [1, 1, 1, 2, 2]
    assert first.scene.track.tolist() == [0, 1, 2, 1, 2]
    assert clips["seq01/41"].scene.track.tolist() == [-1, -1]


def test_crossing_and_walking_merge_on_request(social):
    groups, clips = prepared(social, merge=True)
    assert groups["activity"].names == ("moving", "waiting", "queuing", "talking")
    assert labels(groups, clips["seq01/1"].scene) == ("moving", ["none", "moving", "moving"])
    assert labels(groups, clips["seq01/41"].scene)[0] == "waiting"


def test_inputs_tell_nothing_of_labels_groups_ids_or_the_order_of_rows(social, tmp_path):
    rng = np.random.default_rng(0)
    other = rng.permutation(ROWS)
    other[:, [5, 6, 8]] = rng.integers(1, 6, (len(ROWS), 3))
    other[:, 7] = 100 - other[:, 7]
    write(tmp_path / "other/1_annotations.txt", other)
    assert inputs(prepared(tmp_path / "other")[1]) == inputs(prepared(social)[1])


def test_the_original_layout_is_linked_into_the_same_tracks(social, tmp_path):
    rows = ROWS[:6, :7].copy()
    write(social / "1_annotations.txt", ROWS[:6])
    rows[:, 3:5] -= rows[:, 1:3]
    between = rows + np.eye(7, dtype=int)[0]  # copies in the frames that were not annotated
    write(tmp_path / "original/seq01/annotations.txt", np.concatenate([rows, between]))
    assert inputs(prepared(tmp_path / "original")[1]) == inputs(prepared(social)[1])


def test_mistakes_are_named(social):
    with pytest.raises(UserError, match=r"seq01/frame0001\.jpg does not exist.*pixels=false"):
        read(social, {})
    with pytest.raises(UserError, match="odd"):
        prepared(social, window=4)
    write(social / "2_annotations.txt", ROWS * [1, 1, 1, 1, 1, 2, 1, 1, 1])
    with pytest.raises(UserError, match=r"2_annotations\.txt, line 1: The action .* 1 to 6"):
        prepared(social)


def test_the_published_files(real_data, tmp_path):
    clips = prepared(real_data / "collective")[1].values()
    assert sum(c.split == "test" and "activity" in c.scene.labels for c in clips) == 775

    agreeing = []  # links from boxes alone, against Social-CAD's tracks
    for path in annotation_files(real_data / "collective").values():
        rows = np.loadtxt(path)[:, :7]
        rows[:, 3:5] -= rows[:, 1:3]
        write(tmp_path / "annotations.txt", rows)
        true, linked = read_sequence(path), read_sequence(tmp_path / "annotations.txt")
        for n in (n for n in true if n + 10 in true):
            truth, ours = (
                sequence[n].track[:, None] == sequence[n + 10].track for sequence in (true, linked)
            )
            agreeing += list(ours[truth])
    assert np.mean(agreeing) > 0.97
