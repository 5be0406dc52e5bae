"""The pictures and the page, of a model that the renderer has never heard of."""

import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageColor

from jaxsocial import InputsFailed, UserError
from jaxsocial.prediction.render.marks import color_of
from tests.prediction.ruler import LEFT, NEAR, write_boxes
from tests.reports.test_page import QUIET


def left_edge(pixels, person):
    """Of that person's box, in the input's pixels, by its colour in a row below all else."""
    row = np.asarray(pixels)[round(0.75 * len(pixels))].astype(int)
    alike = np.abs(row - ImageColor.getrgb(color_of(person))).sum(-1) < 108  # H.264 blurs it
    return alike.argmax() * 64 / len(row)


def test_boxes_follow_their_people_through_the_video(for_videos, walk, tmp_path):
    video, boxes = walk(40)
    [got] = for_videos.predict(video, boxes=boxes, render=tmp_path / "out")
    with av.open(got["files"][0]) as container:
        frames = [(f.time, f.to_ndarray(format="rgb24")) for f in container.decode(video=0)]
    assert [time for time, _ in frames] == pytest.approx(np.arange(40) / 10)
    for number in (22, 25, 27, 33):  # 25 and 33 lie between frames that the model saw
        assert left_edge(frames[number][1], 9) == pytest.approx(number, abs=0.4)


def test_nothing_of_the_users_is_lost(for_photos, photo, tmp_path):
    photos = [photo("a/x.jpg"), photo("b/x.jpg")]
    boxes = write_boxes(tmp_path / "boxes.csv", [("a/x.jpg", 0, -1, 8), ("b/x.jpg", 0, -1, 40)])
    out = tmp_path / "a"
    (out / "index.html").write_text("mine")
    before = {file: file.read_bytes() for file in out.iterdir()}
    result = for_photos.result(*photos, boxes=boxes, render=out)
    made = sorted(out.rglob("*"))
    edges = [left_edge(np.asarray(Image.open(p["files"][0])), 0) for p in result["predictions"]]
    assert edges == pytest.approx([8, 40], abs=0.4)
    assert for_photos.result(out, photos[1], boxes=boxes, render=out) == result
    assert sorted(out.rglob("*")) == made and result["page"] == str(out / "index-2.html")
    assert {file: file.read_bytes() for file in before} == before


def test_edited_pictures_and_pages_stay(for_videos, walk, tmp_path):
    video, boxes = walk(10)
    out = tmp_path / "[1] *? %d"
    first = for_videos.result(video, boxes=boxes, render=out)
    assert for_videos.result(video, boxes=boxes, render=out) == first
    edited = {file: file.read_bytes() + b" " for file in out.rglob("[!.]*") if file.is_file()}
    assert {file.suffix for file in edited} == {".html", ".jpg", ".mp4"}
    for file, content in edited.items():
        file.write_bytes(content)
    second = for_videos.result(video, boxes=boxes, render=out)
    assert {file: file.read_bytes() for file in edited} == edited
    page, files = Path(second["page"]).read_text(), second["predictions"][0]["files"]
    assert all(Path(file) not in edited and Path(file).name in page for file in files)
    with av.open(files[0]) as container:
        assert len(list(container.decode(video=0))) == 10


def test_pictures_never_join_a_folder_of_frames(for_videos, photo):
    frames = photo("frames/1.png").parent
    with pytest.raises(UserError, match="another folder"):
        for_videos.predict(frames, render=frames)


def test_the_page_in_a_browser(for_videos, walk, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs a browser: put chromium on PATH")
    video, boxes = walk(30, "<img src=x> 散步 #1%.mp4")
    with pytest.raises(InputsFailed) as raised:
        for_videos.predict(video, tmp_path / "<u>gone.mp4", boxes=boxes, render=tmp_path / "out")
    with playwright.sync_playwright() as driver:
        page, events = driver.chromium.launch(executable_path=chromium, args=QUIET).new_page(), []
        for event in ("pageerror", "dialog", "request"):
            page.on(event, lambda what: events.append(getattr(what, "url", what)))
        page.goto(Path(raised.value.result["page"]).as_uri())
        assert page.locator("script, u, img[src=x], figcaption i, .node span b").count() == 0
        text = page.locator("body").inner_text()
        assert all(
            part in text for part in (video.name, "<u>gone", LEFT, NEAR, "<b>甲</b>", "missing")
        )
        assert page.locator("figcaption").all_inner_texts() == [
            *("Timeline", "Groups: halves", "Nearness", "<i>Rightness</i>", "Others"),
            *("Gaps", "Counts", "Evidence"),
        ]
        assert page.locator(".timeline a").count() == 2 * 3
        assert page.locator(".matrix tbody td").all_inner_texts() == ["", "0.02", "0.02", ""]
        pictures = "all => Promise.all(all.map(i => (i.loading = 'eager', i.decode())))"
        assert page.eval_on_selector_all("img", pictures)
        if page.eval_on_selector("video", "v => v.canPlayType('video/mp4; codecs=avc1.64001f')"):
            duration = page.eval_on_selector("video", "v => v.play().then(() => v.duration)")
            assert duration == pytest.approx(3, abs=0.11)
        page.set_viewport_size({"width": 375, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert all(str(url).startswith((tmp_path.as_uri(), "data:")) for url in events)
