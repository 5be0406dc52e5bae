import csv
import json
import logging

import numpy as np
import pytest

from jaxsocial.errors import UserError
from jaxsocial.sources import films
from jaxsocial.sources.films import samples as film_samples
from jaxsocial.sources.prepare import prepare

CATALOGUE = [
    {"title": "Harbour", "year": 1999, "cast": ["Ann Lee", "王明", "Cy Young, Jr."]},
    {"title": "Harbour", "year": 2020, "cast": ["Dev", ")", "Ann Lee"]},
    {"title": "长河", "year": 2011, "cast": ["王明"]},
    {"title": "Silent", "year": 2001, "cast": []},
]
HEADER = "text_embedding,type,genre,title,year,actors,split\n"
SAMPLES = HEADER + (
    "1 0,Film,drama;war,harbour,2020,ANN  LEE、Nobody,train\n"
    "0 1,film,War,Harbour (1999),,王明,train\n"
    ",series,,长河,,,test\n"
    "2 2,,drama,Unlisted,,Dev;dev,test\n"
)


def written(path, rows):
    if path.suffix == ".csv":  # as pandas saves lists
        with path.open("w", newline="", encoding="utf-8") as file:
            table = csv.DictWriter(file, rows[0])
            table.writeheader()
            table.writerows(rows)
    else:
        lines = map(json.dumps, rows if path.suffix == ".jsonl" else [rows])
        path.write_text("\n\n".join(lines))
    return path


def read(source, **options):
    contents = films.read(source, options)
    return contents.schema, list(contents.entries(range(len(contents.names))))


def casts(schema):
    tables = schema.tables
    actors = np.split(tables["actors"][tables["cast"]], tables["cast_starts"][1:-1])
    return dict(zip(schema.labels["title"].names, map(list, actors), strict=True))


@pytest.fixture
def prepared(tmp_path):
    def prepared(samples=SAMPLES, **options):
        (tmp_path / "samples.csv").write_text(samples, encoding="utf-8")
        catalogue = written(tmp_path / "catalogue.json", CATALOGUE)
        return read(tmp_path / "samples.csv", **{"catalogue": catalogue} | options)

    return prepared


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("jaxsocial"), "propagate", True)
    return caplog


@pytest.fixture
def clip(monkeypatch):
    """In place of the towers: a text is its length, and a video three frames."""

    class Clip:
        width = 2

        def texts(self, texts):
            return [np.array([[len(text), 1.0]]) for text in texts]

        def pictures(self, clips, frames):
            video = np.array([[3.0, 0], [0, 1], [0, 5]])[:frames]
            return [video if c.path.suffix == ".mp4" else np.ones((1, 2)) for c in clips]

    monkeypatch.setattr(film_samples, "_clip", lambda source: Clip())
    monkeypatch.setattr("jaxsocial.sources.films.dataset.pinned", lambda name: f"{name}@commit")


def test_a_catalogue_with_equal_queries_still_holds_titles_out(tmp_path):
    rows = [{"title": f"Title {n}", "cast": [f"Actor {n // 2}"]} for n in range(80)]
    splits = prepare("films", written(tmp_path / "titles.json", rows), tmp_path / "d", {})["splits"]
    assert splits == {"train": 56, "validation": 12, "test": 12}


@pytest.mark.parametrize("suffix", [".csv", ".json", ".jsonl"])
def test_a_catalogue_alone_asks_for_each_title_by_a_part_of_its_cast(tmp_path, suffix):
    schema, entries = read(written(tmp_path / f"catalogue{suffix}", CATALOGUE), seen=2)
    assert casts(schema) == {
        "Harbour (1999)": ["Ann Lee", "王明", "Cy Young, Jr."],
        "Harbour (2020)": ["Dev", "Ann Lee"],
        "长河": ["王明"],
        "Silent": [],
    }
    assert [len(entry.scene.ids["actors"]) for entry in entries] == [2, 2, 1]
    for name, _, _, record in entries:
        assert schema.labels["title"].names[record.labels["title"][0]] == name
        assert set(schema.tables["actors"][record.ids["actors"]]) <= set(casts(schema)[name])


def test_wrong_names_replace_their_share_of_the_same_questions(tmp_path):
    rows = [{"title": f"T{n}", "cast": [f"A{n}", f"B{n}"]} for n in range(400)]
    path = written(tmp_path / "catalogue.json", rows)
    clean, wrong = (
        np.array([e.scene.ids["actors"] for e in read(path, seen=1, wrong=fraction)[1]])
        for fraction in (0, 0.3)
    )
    assert (clean != wrong).mean() == pytest.approx(0.3, abs=0.06)
    [part] = films.read(path, {"seen": 1}).entries([7])
    assert part.scene.ids["actors"] == clean[7]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("片名;演员\n甲;A / B\n甲;C\n", {"甲 (1)": ["A", "B"], "甲 (2)": ["C"]}),
        ("片名,演员\n甲,A\n乙,A\n甲,B\n", {"甲": ["A", "B"], "乙": ["A"]}),  # a row for each role
        ("id,片名,演员\nx,甲,A\ny,甲,B\nx,甲,C\n", {"甲 (x)": ["A", "C"], "甲 (y)": ["B"]}),
        (
            "片名,演员\nUp,A|B\nUp (1),C\nUp,D\n",
            {"Up (1)'": ["A", "B"], "Up (1)": ["C"], "Up (2)": ["D"]},
        ),
    ],
)
def test_namesakes_stay_apart_under_the_users_own_columns(tmp_path, text, expected):
    (tmp_path / "c.csv").write_text(text, encoding="utf-8")
    assert casts(read(tmp_path / "c.csv", columns={"title": "片名", "cast": "演员"})[0]) == expected


def test_samples_are_matched_to_the_catalogue(prepared, warnings):
    schema, entries = prepared()
    records = [
        {
            key: [schema.labels[key].names[n].lower() for n in ids]
            for key, ids in e.scene.labels.items()
        }
        | {key: schema.tables[key][ids].tolist() for key, ids in e.scene.ids.items()}
        for e in entries
    ]
    assert records == [
        {
            "type": ["film"],
            "genre": ["drama", "war"],
            "title": ["harbour (2020)"],
            "actors": ["Ann Lee"],
        },
        {"type": ["film"], "genre": ["war"], "title": ["harbour (1999)"], "actors": ["王明"]},
        {"type": ["series"], "title": ["长河"]},
        {"genre": ["drama"], "title": ["unlisted"], "actors": ["Dev"]},
    ]
    assert [e.scene.vectors.get("text", np.zeros(0)).tolist() for e in entries[1:3]] == [
        [[0, 1]],
        [],
    ]
    assert schema.tables["sampled"].tolist() == [0, 1, 2, 4]
    assert "Nobody" in warnings.text
    assert "Unlisted" in warnings.text


def test_embeddings_come_from_one_file_or_from_many(prepared, tmp_path):
    np.save(tmp_path / "all.npy", [[1, 2, 3], [np.nan] * 3])
    np.save(tmp_path / "one.npy", np.eye(2))
    table = 'image_embedding,title\none.npy,Silent\n"[[1, 2], [3, 4e0]]",Silent\n'
    _, (first, second) = prepared(table, text_embeddings=tmp_path / "all.npy")
    assert first.scene.vectors["text"].tolist() == [[1, 2, 3]]
    assert first.scene.vectors["image"].tolist() == [[1, 0], [0, 1]]
    assert {k: v.tolist() for k, v in second.scene.vectors.items()} == {"image": [[1, 2], [3, 4]]}


def test_rows_that_share_a_picture_share_a_split(prepared, tmp_path, clip):
    for n in range(10):
        (tmp_path / f"{n}.png").touch()
    _, entries = prepared(
        "image,text,title\n" + "".join(f"{n % 10}.png,t,Silent\n" for n in range(30))
    )
    assert len({entry.name for entry in entries}) == 30
    assert len({entry.split for entry in entries}) == 3
    assert len({(n % 10, entry.split) for n, entry in enumerate(entries)}) == 10


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1 0,,,Harbour,,,", r"line 2: 2 titles are called 'Harbour'.*'Harbour \(1999\)'"),
        ("1 0,,,,,Dev,", "line 2: The sample has no type, genre or title"),
        ("1 0,,,Silent,,,\n1 2 3,,,Silent,,,", "line 3: Its embedding has 3 numbers"),
        ("1 x,,,Silent,,,", "line 2: An embedding must be a list of numbers"),
        ("1 inf,,,Silent,,,", "line 2: An embedding must be finite"),
        ("gone.npy,,,Silent,,,", "gone.npy: Cannot read numbers"),
        (f"1 0,,,Silent,,{'x' * 201},", "line 2: The name .* separators="),
    ],
)
def test_mistakes_name_their_line(prepared, rows, message):
    with pytest.raises(UserError, match=message):
        prepared(HEADER + rows)


def test_a_pickle_is_never_loaded(prepared, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}] * 4), allow_pickle=True)
    with pytest.raises(UserError, match="Cannot read numbers"):
        prepared(image_embeddings=tmp_path / "objects.npy")


def test_raw_inputs_become_records_of_the_run(prepared, tmp_path, clip, warnings):
    for name in ("a.png", "b.mp4"):
        (tmp_path / name).touch()
    schema, _ = prepared("image,字幕,title\na.png,hello,Silent\n", columns={"text": "字幕"})
    assert schema.extraction["clip"] == "timm/resnet50_clip.openai@commit"
    (tmp_path / "said.txt").write_text("four\n")
    [(_, text)] = films.read_inputs(tmp_path / "said.txt", schema)
    assert text.vectors["text"].tolist() == [[4, 1]]
    # The run has seen only stills, so a video's frames come as their mean direction.
    [(_, video)] = films.read_inputs(tmp_path / "b.mp4", schema)
    np.testing.assert_allclose(video.vectors["image"], [[1 / 3, 2 / 3]])

    table = written(tmp_path / "new.json", {"字幕": "hi", "actors": ["dev", "Nobody"]})
    [(name, record)] = films.read_inputs(table, schema)
    assert (name, list(record.vectors)) == (f"{table}#1", ["text"])
    assert schema.tables["actors"][record.ids["actors"]].tolist() == ["Dev"]
    assert [ids["unknown_actors"] for ids in films.describe_inputs(table, schema)] == [["Nobody"]]
    assert warnings.text.count("Nobody") == 1


def test_raw_input_that_the_run_cannot_read_is_refused(prepared, tmp_path):
    schema, _ = prepared()
    (tmp_path / "said.txt").write_text("four")
    with pytest.raises(UserError, match="your own text embeddings"):
        films.read_inputs(tmp_path / "said.txt", schema)
    with pytest.raises(UserError, match="reads no image, only text and actors"):
        films.read_inputs(tmp_path / "still.png", schema)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("text,poster,title\nhi,https://example.org/1.jpg,Up\n", {}, "never fetched.*image=none"),
        ("caption,subtitle,title\nhi,ho,Up\n", {}, "'caption' or 'subtitle'.*columns.text=NAME"),
        ("text,title,category\nhi,Up,war\n", {}, "Is 'category' the genre"),
        ("text,title,split1\nhi,Up,test\n", {}, "Is 'split1' the split"),
        ("text,title\nhi,Up\n", {"seen": 2}, "'seen' has no effect"),
    ],
)
def test_columns_and_keys_that_would_be_lost_are_refused(prepared, table, options, message):
    with pytest.raises(UserError, match=message):
        prepared(table, **options)


def test_parts_of_a_video_are_cut_and_share_a_split(prepared, tmp_path, clip, monkeypatch):
    spans, towers = [], film_samples._clip("")
    pictures = towers.pictures
    towers.pictures = lambda clips, frames: spans.extend(clips) or pictures(clips, frames)
    monkeypatch.setattr(film_samples, "_clip", lambda source: towers)
    (tmp_path / "a.mp4").touch()
    _, entries = prepared("video,Start (s),Stop (s),title\na.mp4,1,2,Silent\na.mp4,5,,Silent\n")
    assert [(part.start, part.end) for part in spans] == [(1, 2), (5, None)]
    assert {entry.group for entry in entries} == {"a.mp4"}
