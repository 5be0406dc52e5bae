import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsocial.core.backend import PORTABLE, Backend
from jaxsocial.core.rows import Rows
from jaxsocial.errors import UserError
from jaxsocial.models.msgrm import MSGRM, MSGRMConfig
from tests.models import reference
from tests.models.harness import (
    SMALL,
    assert_close,
    assert_equals_the_loop,
    largest_array_of,
    run,
    weights_and_moments,
)
from tests.models.scenes import random_batch


def network(config, spec, backend):
    return MSGRM.create(config, spec, backend, {})


CASES = {
    "the paper": ({"layers": 2, "scales": (1, 2, 4)}, {}),
    "the other options": (
        {"inputs": "both", "links": "same", "reach": 2, "overlap": 2, "propagation": "dense"}
        | {"query": "frame", "gates": "one", "pooling": "max", "lstm_in_head": True}
        | {"changes": True, "feature_dropout": 0.5},
        {},
    ),
    "geometry, no LSTM": (
        {"inputs": "geometry", "lstm": False, "propagation": "jraph"}
        | {"windows": (3,), "strides": (1,)},
        {},
    ),
    "no features at all": ({"links": "track"}, {"box_width": 0, "frame_width": 0}),
    "no frame features": ({"layers": 0, "query": "frame"}, {"frame_width": 0}),
    "no graph, no attention": ({"graph": False, "attention": False, "lstm": False}, {}),
    "no layers, one frame": ({"layers": 0}, {"frames": 1}),
    "no objects": ({"links": "both", "lstm": False}, {"objects": 0}),
    "the LSTM alone": ({"inputs": "none"}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_scores_loss_and_gradients_equal_the_loop(case):
    """The batch has NaN in its padding, an empty frame and an empty clip."""
    settings, data = CASES[case]
    config, (batch, spec) = MSGRMConfig(**SMALL | settings), random_batch(**data)
    assert_equals_the_loop(network(config, spec, PORTABLE), batch)


def test_more_padding_changes_nothing():
    """More frames, more slots of both kinds, and no NaN where the other batch has it."""
    config = MSGRMConfig(**SMALL, windows=(2,), inputs="both", query="frame", lstm_in_head=True)
    (batch, spec), (_, roomy) = random_batch(), random_batch(frames=7, people=3, objects=3)

    def widen(x, value=0):
        x = np.insert(x, [2, 4], value, axis=2) if x.shape[1:3] == (5, 4) else x
        return np.nan_to_num(np.insert(x, [5, 5], value, axis=1))

    keys = ("frame_mask", "mask", "boxes", "track", "frame_features")
    rows = Rows(np.nan_to_num(batch.box_features.table), widen(batch.box_features.at, -1))
    padded = batch._replace(**{key: widen(getattr(batch, key)) for key in keys}, box_features=rows)
    model = network(config, spec, PORTABLE)
    state = weights_and_moments(model, batch)
    assert_close(run(network(config, roomy, PORTABLE), *state, padded), run(model, *state, batch))


def test_bfloat16_stays_near_float32():
    config, (batch, spec) = MSGRMConfig(**SMALL), random_batch()
    model = network(config, spec, Backend(dtype=jnp.bfloat16))
    params, stats = weights_and_moments(model, batch)
    gradients, scores, _ = run(model, params, stats, batch)
    assert_close(scores, reference.scores_and_loss(config, spec, params, stats, batch)[0], 0.03)
    assert all(g.dtype == np.float32 and np.isfinite(g).all() for g in jax.tree.leaves(gradients))


@pytest.mark.parametrize("box_width, frame_width", [(0, 0), (3, 0), (0, 2)])
def test_every_input_runs_on_every_kind_of_dataset(box_width, frame_width):
    batch, spec = random_batch(box_width=box_width, frame_width=frame_width)
    looks = {"appearance"} if box_width else set()
    for inputs, embedded in [
        ("appearance", looks or {"geometry"}),
        ("geometry", {"geometry"}),
        ("both", looks | {"geometry"}),
    ]:
        model = network(MSGRMConfig(**SMALL, inputs=inputs), spec, PORTABLE)
        params, _ = weights_and_moments(model, batch)
        assert params.keys() & {"appearance", "geometry"} == embedded


@pytest.mark.parametrize("propagation", ["band", "dense", "jraph"])
def test_memory_is_linear_in_the_clips_length(propagation):
    def largest(frames):
        batch, spec = random_batch(frames)
        config = MSGRMConfig(**SMALL | {"scales": (1,)}, inputs="both", propagation=propagation)
        return largest_array_of(network(config, spec, PORTABLE), batch)

    assert largest(4096) < min(2.1 * largest(2048), (4096 * 4) ** 2 / 8)


@pytest.mark.parametrize(
    "settings, data, message",
    [
        ({"windows": (2,), "strides": (3,)}, {}, "model.strides: 3 is longer"),
        ({"strides": (1, 1)}, {}, "one of model.strides for each window"),
        ({"scales": ()}, {}, "at least one of model.scales"),
        ({"inputs": "none", "lstm": False}, {}, "model.lstm=true"),
        ({"inputs": "none"}, {"frame_width": 0}, "frame features"),
    ],
)
def test_impossible_settings_are_refused(settings, data, message):
    with pytest.raises(UserError, match=message):
        network(MSGRMConfig(**SMALL | settings), random_batch(**data)[1], PORTABLE)
