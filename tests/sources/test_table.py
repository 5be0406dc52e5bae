import unicodedata

import pytest

from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.given import read_boxes
from jaxsocial.sources.boxes.options import BoxOptions
from jaxsocial.sources.tables import table
from jaxsocial.sources.tables.table import below_title, read_rows, read_table
from jaxsocial.sources.video_views.annotations import list_videos
from jaxsocial.sources.video_views.options import VideoViewOptions
from jaxsocial.sources.videos import VideoOptions, list_clips

ROWS = [["1", "20", "30"], ["2", "21", "31"]]


@pytest.fixture
def saved(tmp_path):
    def saved(text, name="a.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return saved


@pytest.mark.parametrize("delimiter", [" ", "  ", "\t", ",", ", ", ";", "|"])
@pytest.mark.parametrize("above", ["", "\ufeff", "sep=;\n", "Game 1, hall B; draft\r\n\r\n"])
def test_what_stands_above_the_rows_does_not_choose_their_delimiter(saved, delimiter, above):
    text = above + "".join(delimiter.join(row) + "\t\r\n" for row in ROWS)
    assert list(below_title(read_rows(saved(text))).values()) == ROWS


def test_quotes_keep_a_cell_whole(saved):
    rows = read_rows(saved('sep=,\n"Ann, Bo.mp4",007\nb.mp4,NA\n'))
    assert rows == {2: ["Ann, Bo.mp4", "007"], 3: ["b.mp4", "NA"]}


def test_a_faulty_first_row_is_not_taken_for_a_title(saved):
    assert list(below_title(read_rows(saved("Title\n#REF!,1,2,3,4\n1,1,2,3,4\n")))) == [2, 3]


@pytest.mark.parametrize("above", ["sep=;", "Video, second camera", "Video;May;;"])
def test_a_title_that_names_a_column_is_not_the_header(saved, above):
    parsed = read_table(saved(f"{above}\nVideo;Label;Split\na.mp4;video;train\n"), ["video"])
    assert parsed.header == ["Video", "Label", "Split"]
    assert parsed.rows == {3: ["a.mp4", "video", "train"]}


def test_a_point_beside_decimal_commas_is_ambiguous(saved):
    def numbers(*cells):
        path = saved("x;y\n" + "".join(f"{cell};0\n" for cell in cells))
        return read_table(path, ["x"]).numbers(0).tolist()

    assert numbers("0.5", "1.200") == numbers("0,5", "1,2000") == [0.5, 1.2]
    with pytest.raises(UserError, match=r"line 3: '1.200' is ambiguous.*1,2000 or 1200"):
        numbers("0,5", "1.200")
    with pytest.raises(UserError, match=r"line 2: '1.200' is ambiguous"):
        list_clips(saved("path;label;start;end\na.mp4;hug;0,5;1.200\n"), VideoOptions())


def test_accents_stored_in_two_ways_are_one_class_and_one_group(saved):
    spelled = [unicodedata.normalize(form, "café") for form in ("NFC", "NFD")]
    rows = [f"{saved('', f'{n}.mp4').name},{name},{name}\n" for n, name in enumerate(spelled)]
    items, _, groups = list_clips(saved("path,label,group\n" + "".join(rows)), VideoOptions())
    assert len(groups["label"].names) == len({item.group for item in items}) == 1


@pytest.mark.parametrize("above", ["", "Tags,,\n,,\n", "# May, 2019\n", "path,label\n"])
def test_video_annotations_below_a_title_or_header(saved, above):
    rows = "".join(f"{saved('', name).name},007\n" for name in ("a.mp4", "b.mp4"))
    items, _, groups = list_videos(saved(above + rows), VideoViewOptions())
    assert ([item.name for item in items], groups["label"].names) == (["a.mp4", "b.mp4"], ("007",))


def test_coco_ids_may_be_written_as_floats(saved, tmp_path):
    path = saved('[{"image_id": 7.0, "category_id": 1.0, "bbox": [1, 2, 3, 4]}]', "a.json")
    scene = read_boxes(path, BoxOptions(person=("1",))).of(tmp_path / "007.jpg").scene()
    assert (scene.is_person.tolist(), scene.category.tolist()) == ([True], [1])


def test_a_table_past_the_limit_is_not_read(saved):
    with (path := saved("")).open("wb") as file:
        file.truncate(table.MAX_BYTES + 1)
    with pytest.raises(UserError, match="larger than the 256 MiB"):
        read_rows(path)
