import struct
from types import SimpleNamespace

import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from jaxsocial.errors import UserError
from jaxsocial.runs.metric_log import MetricWriter
from tests.training.tiny import lines


def read_events(run):
    [file] = (run / "tensorboard").glob("*tfevents*")
    rest = file.read_bytes()
    while rest:
        size, size_sum = struct.unpack("<QI", rest[:12])
        event, (event_sum,) = rest[12 : 12 + size], struct.unpack_from("<I", rest, 12 + size)
        assert (size_sum, event_sum) == (masked_crc32c(rest[:8]), masked_crc32c(event))
        yield Event.FromString(event)
        rest = rest[16 + size :]


def test_lines_and_events_forget_what_follows_the_step_of_resuming(tmp_path):
    run, long_name = SimpleNamespace(path=tmp_path), "é" * 100
    journal = MetricWriter(run, 0)
    journal.write(1, "train", {"loss": 0.5, "broken": float("nan"), "map": None})
    journal.write(300, "train", {"loss": 9.0})
    journal.close()
    journal = MetricWriter(run, 299)
    journal.write(2**30, "validation", {"loss": 0.25, long_name: 1.0})
    journal.close()
    assert lines(tmp_path) == [
        {"step": 1, "split": "train", "loss": 0.5, "map": None},
        {"step": 2**30, "split": "validation", "loss": 0.25, long_name: 1.0},
    ]
    first, *events = read_events(tmp_path)
    assert first.file_version == "brain.Event:2" and first.wall_time > 0
    assert [(e.step, v.tag, v.simple_value) for e in events for v in e.summary.value] == [
        (1, "train/loss", 0.5),
        (2**30, "validation/loss", 0.25),
        (2**30, f"validation/{long_name}", 1.0),
    ]


def test_a_damaged_line_is_one_message(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("step,loss\n")
    with pytest.raises(UserError, match=r"metrics\.jsonl is damaged"):
        MetricWriter(SimpleNamespace(path=tmp_path), 5)
