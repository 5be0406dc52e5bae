"""Tables and lists of videos, as annotation tools, datasets and spreadsheets write them."""

import datetime
import re
import shlex

import openpyxl
import pytest

from jaxsocial.config.fields import apply, parse_pairs
from jaxsocial.errors import UserError
from jaxsocial.sources import videos
from jaxsocial.sources.tables import table
from jaxsocial.sources.videos import VideoOptions, list_clips
from tests.extract.videos import moving_pattern, write_video


@pytest.fixture
def listed(tmp_path):
    for name in ("one.mp4", "two, b.mp4", "my clip.avi", "yt_000003_000013.mp4", "f/1.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)

    def read(content, *keys):
        path = tmp_path / ("t.txt" if isinstance(content, str) else "t.xlsx")
        path.write_text(content) if isinstance(content, str) else content.save(path)
        items, clips, _ = list_clips(path, apply(VideoOptions(), parse_pairs(keys)))
        return [
            (clip.path.name, clip.start, clip.end, *item.labels.values())
            for item, clip in zip(items, clips, strict=True)
        ]

    return read


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("time_start,time_end", "1.5,4"),
        ("Start (s),Stop (s),Duration (s),Image index start,Time offset (s)", "1.5,4,2.5,37,0"),
        ("onset,offset", "1.5,4"),
        ("tmin,tmax", "1.5 s,4 s"),
        ("startMs,endMs", "1500,4000"),
        ("beginms,finishms", "1500,4000"),
        ("start,duration", "1.5,2.5"),
        ("start_timestamp,stop_timestamp,start_frame,stop_frame", "00:00:01.50,00:00:04.00,9,24"),
        ("start,end", "0 days 00:00:01.500000,0 days 00:00:04"),
        ("Begin Time - hh:mm:ss.ms,Begin Time - ss.msec,End Time - msec", "0:00:01.5,1.5,4000"),
    ],
)
def test_times_under_the_names_of_other_tools(listed, names, cells):
    assert listed(f"path,label,{names}\none.mp4,nod,{cells}\n") == [("one.mp4", 1.5, 4, ("nod",))]


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("from,to", "1,4"),
        ("time", "3"),
        ("Anfang", "0:03"),
        ("when", "0:03-0:09"),
        ("start,until", "1,4"),
        ("start,length", "1,4"),
        ("frame", "3"),
        ("first frame,last frame", "3,9"),
        ("usage", "test"),
        ("split 1", "2"),
    ],
)
def test_a_column_that_may_matter_is_asked_about_until_the_advice_is_taken(listed, names, cells):
    text, keys = f"path,label,{names}\none.mp4,nod,{cells}\n", []
    for name in [name for name in names.split(",") if name != "start"]:
        with pytest.raises(UserError, match=f"Is '{name}' the") as question:
            listed(text, *keys)
        keys += shlex.split(re.search(r"ignore it, add (.*)\.$", str(question.value))[1])
    assert listed(text, *keys)[0][2:] == (None, ("nod",))


def test_facts_about_a_whole_video_are_no_question(listed):
    text = (
        ",Unnamed: 0,video,choice,fps,num_frames,duration,lead_time,created_at,time_of_day,gender\n"
        "0,0,one.mp4,nod,25,250,10,3.2,2020-01-02T10:00:00Z,noon,1\n"
    )
    assert listed(text) == [("one.mp4", None, None, ("nod",))]


def test_a_second_column_of_classes_is_asked_about_unless_it_renames_the_first(listed):
    text = "path,{},{}\none.mp4,4,nod\nmy clip.avi,{},bow\n"
    assert [row[3:] for row in listed(text.format("class_id", "class_name", 5))] == [
        (("nod",),),
        (("bow",),),
    ]
    with pytest.raises(UserError, match=r"columns.label=label .* columns.label=label,action"):
        listed(text.format("label", "action", 4))


def test_frame_numbers_become_the_seconds_of_their_video(listed, tmp_path):
    write_video(tmp_path / "real.mp4", moving_pattern(20, 32, 32))
    text = "path,label,start_frame,end_frame\nreal.mp4,nod,5,9\nreal.mp4,nod,10,19\n"
    rows = listed(text, "columns.start=start_frame", "columns.end=end_frame")
    assert [row[1:3] for row in rows] == [(0.5, 1.0), (1.0, None)]


def test_a_path_finds_its_file_however_its_accents_are_stored(listed, tmp_path):
    (tmp_path / "caf\u00e9.mp4").touch()
    assert listed("path,label\ncafe\u0301.mp4,nod\n")[0][3] == ("nod",)


def test_kinetics_names_whole_videos_or_clips_that_are_cut_already(listed):
    text = "label,youtube_id,time_start,time_end,is_cc\nnod,yt,3,13,0\nbow,one,2,12,0\n"
    assert [row[:3] for row in listed(text)] == [
        ("yt_000003_000013.mp4", None, None),
        ("one.mp4", 2, 12),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("one.mp4 0\r\nmy clip.avi 12\r\n", {"one.mp4": ("0",), "my clip.avi": ("12",)}),
        ("Clips of May\n\none.mp4\tshake hands\n", {"one.mp4": ("shake hands",)}),
        ("one.mp4 shake hands\n", {"one.mp4": ("shake hands",)}),
        ('"two, b.mp4",nod\none.mp4,video\n', {"two, b.mp4": ("nod",), "one.mp4": ("video",)}),
        ("one.mp4 1 5\nmy clip.avi 5\n", {"one.mp4": ("1", "5"), "my clip.avi": ("5",)}),
        ("f 1 7\n", {"f": ("7",)}),  # a folder, its number of frames and its label
        ("one 3\n", {"one.mp4": ("3",)}),
        ("path label\none.mp4 3\n", {"one.mp4": ("3",)}),
    ],
)
def test_lists_of_paths_and_labels(listed, text, expected):
    assert {row[0]: row[3] for row in listed(text)} == expected


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("one.mp4 2 9 1\nmy clip.avi 0 5 1\n", [], "line 1: Several values follow the path"),
        ("one.mp4,nod,train\n", [], "line 1: Several values follow the path"),
        ("gone/away 1\none.mp4 2\n", [], "line 1: .*away does not exist"),
        ("path,label,start\none.mp4,x,?\n", [], r"The start '\?' must be seconds"),
        ("one.mp4 2\n", ["columns.label=x"], "'columns.label' has no effect"),
        ("path,label\nhttps://example.org/a.mp4,x\n", [], "web addresses, which are never"),
        ("path,label,start_s,begin\none.mp4,x,1,2\n", [], "'start_s' or 'begin'"),
    ],
)
def test_mistakes(listed, text, keys, message):
    with pytest.raises(UserError, match=message):
        listed(text, *keys)


@pytest.mark.parametrize("key", ["columns.path", "root", "first_frame", "box_columns.frame"])
def test_a_key_without_effect_is_refused(tmp_path, key):
    with pytest.raises(UserError, match=f"'{key}' (has no effect|says how to read boxes)"):
        videos.read(tmp_path, {key: "1"})


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def test_a_workbook_with_its_own_kinds_of_cells(listed):
    book = workbook(
        ["Coding, May"],
        [],
        [None, "Path", "Label", "Start", "End", "Coded on"],
        [None, "one.mp4", 7, datetime.time(0, 1, 15, 500000), 80.25, datetime.date(2020, 1, 2)],
        [None, "two, b.mp4", "nod\nbow", datetime.time(1, 15), datetime.timedelta(minutes=2)],
        [None, "my clip.avi", 3.0, None, "#N/A"],
    )
    book.active["C4"].number_format, book.active["D5"].number_format = "000", "h:mm"
    book.create_sheet("Notes", 0).append(["Ask about the second clip"])
    assert listed(book) == [
        ("one.mp4", 75.5, 80.25, ("007",)),
        ("two, b.mp4", 75, 120, ("nod", "bow")),
        ("my clip.avi", None, None, ("3",)),
    ]
    book["Sheet"]["B6"] = "gone.mp4"
    with pytest.raises(UserError, match=r"line 6: .*gone.mp4"):
        listed(book)


def test_a_workbook_without_a_header_or_with_flags(listed):
    assert listed(workbook(["my clip.avi", 4])) == [("my clip.avi", None, None, ("4",))]
    book = workbook(["path", "label a", "label b"], ["one.mp4", False, True])
    assert listed(book)[0][3] == ("label b",)


def test_workbooks_that_cannot_be_read_rightly_are_refused(listed, tmp_path, monkeypatch):
    book = workbook(["path", "label", "start"], ["one.mp4", "nod", "=1+1"])
    with pytest.raises(UserError, match="formula in C2 was never calculated"):
        listed(book)
    book.active["C2"] = 2
    book.copy_worksheet(book.active)
    with pytest.raises(UserError, match="several sheets"):
        listed(book)
    monkeypatch.setattr(table, "MAX_BYTES", 2 * (tmp_path / "t.xlsx").stat().st_size)
    with pytest.raises(UserError, match="unpacks to more than"):
        listed(book)
    (tmp_path / "t.xlsx").write_text("path,label")
    with pytest.raises(UserError, match="not an Excel workbook"):
        list_clips(tmp_path / "t.xlsx", VideoOptions())
