"""Class weights and label smoothing, against PyTorch and scikit-learn."""

import jax
import numpy as np
import pytest
from sklearn.utils.class_weight import compute_class_weight

from jaxsocial import UserError
from jaxsocial.runs.run import Run
from jaxsocial.training.constants import batch_spec, fit_class_weights
from tests.training import toy
from tests.training.tiny import assert_close, checkpoint, config_of

SGD = "train.optimizer=sgd", "train.momentum=0", "train.learning_rate=0.5"


def torch_training(params, smoothing=0.0, of_kinds=(1, 1, 1), of_tags=(1, 1)):
    """Trains `toy.Plain` on its whole training split."""
    torch = pytest.importorskip("torch")
    functional, (x, kinds, tags) = torch.nn.functional, map(torch.tensor, toy.arrays())
    of_kinds, of_tags = (torch.tensor(np.float32(weights)) for weights in (of_kinds, of_tags))
    params = jax.tree.map(lambda x: torch.tensor(np.array(x), requires_grad=True), params)
    optimizer = torch.optim.SGD(jax.tree.leaves(params), 0.5)
    for _ in range(6):
        hidden = torch.tanh(x @ params["body"]["kernel"] + params["body"]["bias"])
        logits = hidden @ params["head"]["kernel"] + params["head"]["bias"]
        loss = functional.cross_entropy(logits[:, :3], kinds, of_kinds, label_smoothing=smoothing)
        loss += (
            2
            * functional.binary_cross_entropy_with_logits(  # a sum over the two tags
                logits[:, 3:], (1 - smoothing) * tags + smoothing / 2, pos_weight=of_tags
            )
        )
        optimizer.zero_grad(), loss.backward(), optimizer.step()
    return jax.tree.map(lambda x: x.detach().numpy(), params)


def balanced(labels):
    return compute_class_weight("balanced", classes=np.unique(labels), y=labels)


def test_each_run_of_a_sweep_has_its_smoothing(plain, tmp_path):
    grid, out = {"train.label_smoothing": [0, 0.3]}, tmp_path / "sweep"
    for smoothing, row in zip((0, 0.3), plain.sweep(*SGD, grid=grid, out=out)["rows"], strict=True):
        got = checkpoint(out / row["members"][0]["run"])["params"]
        assert_close(got, torch_training(plain.build().params, smoothing))


def test_named_weights_and_a_test_loss_without_them(plain, tmp_path):
    weights = "train.class_weights.a=3", {"train.class_weights": {"kind/c": 0.5, "y": 4}}
    result = plain.train(*SGD, *weights, "train.accumulate=2", out=tmp_path / "run")
    want = torch_training(plain.build().params, 0, (3, 1, 0.5), (1, 4))
    assert_close(checkpoint(tmp_path / "run")["params"], want)
    assert Run(tmp_path / "run").config.train.class_weights == {"a": 3, "kind/c": 0.5, "y": 4}
    assert plain.train(*SGD, *weights, out=tmp_path / "run") == result

    with np.load(tmp_path / "run/scores.npz") as stored:
        of_kinds = stored["scores0"][stored["truth0"]]
        of_tags = np.where(stored["truth1"], stored["scores1"], 1 - stored["scores1"])
    loss = -np.log(of_kinds).mean() - np.log(of_tags).sum(1).mean()
    assert result["metrics"]["loss"] == pytest.approx(loss, abs=1e-5)


def test_a_sweep_compares_balanced_weights_with_none(plain, tmp_path):
    grid, out = ["train.class_weights=null,balanced"], tmp_path / "sweep"
    rows = plain.sweep(*SGD, grid=grid, baseline="train.class_weights=null", out=out)["rows"]
    assert rows[1]["baseline"] == rows[0]["name"] == "train.class_weights=null"
    _, kinds, tags = toy.arrays()
    for row, weights in zip(
        rows, [(), (balanced(kinds), balanced(tags.nonzero()[1]))], strict=True
    ):
        got = checkpoint(out / row["members"][0]["run"])["params"]
        assert_close(got, torch_training(plain.build().params, 0, *weights))


def test_balanced_weights_ignore_unlabelled_clips_and_absent_classes(clips):
    config = config_of({"train.class_weights": "balanced"})
    rows = np.flatnonzero(np.arange(40) % 3 != 2)  # none has the act z, and some have no mood
    got = fit_class_weights(config, batch_spec(config, clips), clips, rows)
    moods = np.nonzero([clips[row].labels["mood"] for row in rows if row % 4])[1]
    assert_close(got, {"act": np.r_[balanced(rows % 3), 1], "mood": balanced(moods)})


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("class_weights=blanced", "must be balanced, or be given for a class"),
        ("class_weights.aa=2", "Unknown class 'aa'. Did you mean 'a'"),
        ("class_weights.tags/a=2", "Unknown class 'tags/a'"),
        ("class_weights.a=-1", "'train.class_weights.a' must be a number from 0"),
        ("class_weights.a=nan", "'train.class_weights.a' must be a number from 0"),
        ("label_smoothing=1.5", "from 0 to 1"),
    ],
)
def test_mistakes_are_refused_before_any_writing(plain, tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        plain.train(f"train.{setting}", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
