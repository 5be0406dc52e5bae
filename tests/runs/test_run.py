import numpy as np

from jaxsocial.config import load_config
from jaxsocial.runs.run import Run
from jaxsocial.training.constants import batch_spec


def test_inherited_digests_count_as_training_clips_after_an_extension(clips, tmp_path):
    config = load_config("msgrm/demo", {"train.steps": 2})
    spec, inherited = batch_spec(config, clips), np.array([[7, 8], [9, 9]], np.uint64)
    run = Run.begin(tmp_path, config, clips, spec, False, inherited=inherited)
    expected = [*clips.digests[run.splits(clips)["train"]].tolist(), [7, 8], [9, 9]]
    assert run.seen_digests()[0].tolist() == expected

    (tmp_path / "checkpoints/kept.json").write_text("{}")  # as if it had trained
    longer = Run.begin(tmp_path, load_config("msgrm/demo", {"train.steps": 4}), clips, spec, False)
    assert (longer.planned.train.steps, longer.config.train.steps) == (2, 4)
    assert longer.seen_digests()[0].tolist() == expected
