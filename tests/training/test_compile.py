import jax
import numpy as np
import pytest

from jaxsocial.data.folds import stored_splits
from jaxsocial.data.loading.loaders import ResidentLoader, ShardedLoader, StreamedLoader
from jaxsocial.data.loading.sampler import BatchIndices
from jaxsocial.errors import UserError
from jaxsocial.runtime import devices
from jaxsocial.training import compile as compile_module
from jaxsocial.training.constants import BatchMoments, combine_moments, make_run_params
from tests.data.ragged import training_plan
from tests.training.tiny import assert_close, checkpoint, compile_tiny


@pytest.fixture(scope="module")
def rows(clips):
    return stored_splits(clips.index)["train"]


@pytest.fixture(scope="module")
def start(compiled, rows):
    """One run's first state and `RunParams`, on the host."""
    run_params = make_run_params(compiled.fns.config, len(rows), compiled.measure_stats([rows])[0])
    return compiled.sharding.unstack(compiled.mesh_fns.init(compiled.sharding.stack([run_params])))[
        0
    ], run_params


@pytest.fixture(scope="module")
def on_four_devices(tiny_run, start):
    params = checkpoint(tiny_run)["params"]
    moved = jax.tree.map(lambda a, b: np.abs(a - b).max(), params, start[0].params)
    assert min(jax.tree.leaves(moved)) > 1e-3
    return params


def twenty_steps(compiled, start, rows):
    state, run_params = (compiled.sharding.stack([part]) for part in start)
    for inputs in compiled.feed.training_inputs([rows], [0], [0], 20):
        old, (state, _) = state, compiled.steps[0](state, run_params, compiled.resident, inputs)
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old.params))
    return compiled.sharding.unstack(state)[0]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model.propagation": "dense", "data.placement": "stream"},
        {"model.propagation": "jraph"},
        {"train.accumulate": 3},
    ],
)
def test_one_device_trains_the_weights_of_four(clips, start, rows, on_four_devices, changes):
    assert_close(
        twenty_steps(compile_tiny(clips, changes, count=1), start, rows).params, on_four_devices
    )


def test_sharded_data_trains_the_same_weights(clips, start, rows, on_four_devices, compiled):
    sharded = compile_tiny(clips, {"data.placement": "sharded"})
    whole, part = (one.resident["box_features"].addressable_data(0) for one in (compiled, sharded))
    assert part.size < 0.35 * whole.size
    assert_close(twenty_steps(sharded, start, rows).params, on_four_devices)


def test_pmap_of_the_step_trains_the_same_weights(compiled, clips, start, rows, on_four_devices):
    fns = compiled.fns
    loader = StreamedLoader(
        clips,
        fns.spec,
        fns.config.data,
        np.float32,
        fns.network().precompute,
        compiled.sharding.mesh,
    )
    step = jax.pmap(fns.step, axis_name="data")
    batches = jax.jit(jax.vmap(lambda inputs: loader.batch(None, inputs)))
    state, run_params = jax.tree.map(lambda x: np.stack([x] * 4), start)
    for example, seed in zip(*training_plan(rows, 0, np.arange(20), 17), strict=True):
        plan = BatchIndices(
            np.r_[example, [-1] * 3].reshape(4, 5), np.pad(seed, (0, 3)).reshape(4, 5)
        )
        state, _ = step(state, run_params, jax.device_get(batches(loader.fetch(plan))))
    assert_close(state.params, jax.tree.map(lambda x: np.stack([x] * 4), on_four_devices))


def test_bfloat16_follows_float32_and_keeps_float32_weights(clips, start, rows, tiny_run):
    compiled = compile_tiny(clips, {"train.precision": "bfloat16"}, count=1)
    assert compiled.resident["box_features"].dtype == "bfloat16"
    params, exact = twenty_steps(compiled, start, rows).params, checkpoint(tiny_run)["params"]
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"float32"}
    got, want, first = (
        np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (params, exact, start[0].params)
    )
    assert 0 < np.linalg.norm(got - want) < 0.2 * np.linalg.norm(want - first)


def test_plans_run_on_from_any_step_across_their_blocks(compiled, rows, monkeypatch):
    monkeypatch.setattr("jaxsocial.training.sharding.EXAMPLES_DRAWN", 40)
    plans = np.array(list(compiled.feed.training_inputs([rows], [3], [11], 8)))
    want = training_plan(rows, 3, np.arange(11, 19), 17)
    np.testing.assert_array_equal(plans[:, :, 0, :17], np.stack(want, axis=1))
    assert (plans[:, 0, 0, 17:] == -1).all()


@pytest.mark.parametrize("count", [1, 20, 21, 47])
def test_evaluation_counts_each_example_once(compiled, clips, start, count):
    params, run_params = (
        compiled.sharding.stack([start[0].params]),
        compiled.sharding.stack([start[1]]),
    )
    [everything] = compiled.infer_rows(params, run_params, [np.arange(60)])
    rows = np.random.default_rng(count).permutation(60)[:count]
    [some] = compiled.infer_rows(params, run_params, [rows])
    assert_close(some, jax.tree.map(lambda x: x[rows], everything))
    np.testing.assert_array_equal(some["labels"]["act"], [clips[r].labels["act"] for r in rows])


def test_moments_are_numpys_over_the_training_clips(compiled, clips, rows):
    rows = rows[clips.index.frames[rows] <= 4]  # of longer clips, only chosen frames count
    assert len(rows) > 20  # a second batch
    [got] = compiled.measure_stats([rows])
    for name, key in (("appearance", "box_features"), ("frames", "frame_features")):
        values = np.concatenate([getattr(clips[row], key) for row in rows]).astype(np.float64)
        mean, variance = values.mean(0), values.var(0)
        floor = 1e-2 * np.median(variance) + 1e-4 * mean**2
        assert_close(tuple(got[name]), (mean, np.sqrt(variance + floor)))


def test_constant_or_absent_features_get_a_usable_deviation():
    for count in (0, 5):
        part = BatchMoments(count, np.zeros(3), np.zeros(3))
        np.testing.assert_array_equal(combine_moments([{"x": part}])["x"].std, 1)


def test_data_streams_when_it_does_not_fit_beside_the_step(compiled, clips, monkeypatch):
    assert isinstance(compiled.feed.loader, ResidentLoader)
    data = sum(table.nbytes for table in jax.tree.leaves(compiled.resident))
    needed = compile_module.step_bytes(compiled.steps)
    assert needed > data + compiled.resident["box_features"].nbytes

    def placement(limit):
        monkeypatch.setattr(devices, "memory_limit", lambda: limit)
        return type(
            compile_module.choose_placement(compiled.fns, clips, 1, None, None)[0].feed.loader
        )

    sizes = {ResidentLoader: 4 * data, ShardedLoader: 2 * data, StreamedLoader: data}
    monkeypatch.setattr(compile_module.MeshFns, "compile_steps", lambda self: self.feed.loader)
    monkeypatch.setattr(compile_module, "step_bytes", lambda loader: sizes[type(loader)])
    assert placement(5 * data) is ResidentLoader
    assert placement(3 * data) is ShardedLoader
    assert placement(data + 1) is StreamedLoader
    with pytest.raises(UserError, match=r"Set train\.accumulate=3"):
        placement(data // 2)
