import jax
import numpy as np
import pytest
from jaxsocial.training.grid import measure_moments

from jaxsocial.data.folds import stored_splits
from jaxsocial.data.loading.resident import ResidentLoader, ShardedLoader
from jaxsocial.data.loading.sampler import BatchIndices
from jaxsocial.data.loading.streamed import StreamedLoader
from jaxsocial.errors import UserError
from jaxsocial.runtime import devices
from jaxsocial.training import placement, stats
from jaxsocial.training import program as programs
from jaxsocial.training.constants import constants_of
from jaxsocial.training.evaluation import infer_rows
from tests.data.ragged import training_plan
from tests.training.tiny import assert_close, checkpoint, program_of


@pytest.fixture(scope="module")
def rows(clips):
    return stored_splits(clips.index)["train"]


@pytest.fixture(scope="module")
def start(program, rows):
    """One member's first state and constants, on the host."""
    constants = constants_of(program.task.config, len(rows), measure_moments(program, [rows])[0])
    return program.unstack(program.start(program.stack([constants])))[0], constants


@pytest.fixture(scope="module")
def on_four_devices(tiny_run, start):
    params = checkpoint(tiny_run)["params"]
    moved = jax.tree.map(lambda a, b: np.abs(a - b).max(), params, start[0].params)
    assert min(jax.tree.leaves(moved)) > 1e-3
    return params


def twenty_steps(program, start, rows):
    state, constants = (program.stack([part]) for part in start)
    for inputs in program.training_inputs([rows], [0], [0], 20):
        old, (state, _) = state, program.steps[0](state, constants, program.resident, inputs)
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old.params))
    return program.unstack(state)[0]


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
        twenty_steps(program_of(clips, changes, count=1), start, rows).params, on_four_devices
    )


def test_sharded_data_trains_the_same_weights(clips, start, rows, on_four_devices, program):
    sharded = program_of(clips, {"data.placement": "sharded"})
    whole, part = (own.resident["box_features"].addressable_data(0) for own in (program, sharded))
    assert part.size < 0.35 * whole.size
    assert_close(twenty_steps(sharded, start, rows).params, on_four_devices)


def test_pmap_of_the_step_trains_the_same_weights(program, clips, start, rows, on_four_devices):
    task = program.task
    loader = StreamedLoader(
        clips, task.spec, task.config.data, np.float32, task.network().precompute, program.mesh
    )
    step = jax.pmap(task.step, axis_name="data")
    batches = jax.jit(jax.vmap(lambda inputs: loader.batch(None, inputs)))
    state, constants = jax.tree.map(lambda x: np.stack([x] * 4), start)
    for example, seed in zip(*training_plan(rows, 0, np.arange(20), 17), strict=True):
        plan = BatchIndices(
            np.r_[example, [-1] * 3].reshape(4, 5), np.pad(seed, (0, 3)).reshape(4, 5)
        )
        state, _ = step(state, constants, jax.device_get(batches(loader.fetch(plan))))
    assert_close(state.params, jax.tree.map(lambda x: np.stack([x] * 4), on_four_devices))


def test_bfloat16_follows_float32_and_keeps_float32_weights(clips, start, rows, tiny_run):
    program = program_of(clips, {"train.precision": "bfloat16"}, count=1)
    assert program.resident["box_features"].dtype == "bfloat16"
    params, exact = twenty_steps(program, start, rows).params, checkpoint(tiny_run)["params"]
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"float32"}
    got, want, first = (
        np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (params, exact, start[0].params)
    )
    assert 0 < np.linalg.norm(got - want) < 0.2 * np.linalg.norm(want - first)


def test_plans_run_on_from_any_step_across_their_blocks(program, rows, monkeypatch):
    monkeypatch.setattr("jaxsocial.training.sharding.EXAMPLES_PLANNED", 40)
    plans = np.array(list(program.training_inputs([rows], [3], [11], 8)))
    want = training_plan(rows, 3, np.arange(11, 19), 17)
    np.testing.assert_array_equal(plans[:, :, 0, :17], np.stack(want, axis=1))
    assert (plans[:, 0, 0, 17:] == -1).all()


@pytest.mark.parametrize("count", [1, 20, 21, 47])
def test_evaluation_counts_each_example_once(program, clips, start, count):
    params, constants = program.stack([start[0].params]), program.stack([start[1]])
    [everything] = infer_rows(program, params, constants, [np.arange(60)])
    rows = np.random.default_rng(count).permutation(60)[:count]
    [some] = infer_rows(program, params, constants, [rows])
    assert_close(some, jax.tree.map(lambda x: x[rows], everything))
    np.testing.assert_array_equal(some["labels"]["act"], [clips[r].labels["act"] for r in rows])


def test_moments_are_numpys_over_the_training_clips(program, clips, rows):
    rows = rows[clips.index.frames[rows] <= 4]  # of longer clips, only chosen frames count
    assert len(rows) > 20  # a second batch
    [got] = measure_moments(program, [rows])
    for name, key in (("appearance", "box_features"), ("frames", "frame_features")):
        values = np.concatenate([getattr(clips[row], key) for row in rows]).astype(np.float64)
        mean, variance = values.mean(0), values.var(0)
        floor = 1e-2 * np.median(variance) + 1e-4 * mean**2
        assert_close(tuple(got[name]), (mean, np.sqrt(variance + floor)))


def test_constant_or_absent_features_get_a_usable_deviation():
    for count in (0, 5):
        part = stats.Part(count, np.zeros(3), np.zeros(3))
        np.testing.assert_array_equal(stats.combine([{"x": part}])["x"].std, 1)


def test_data_streams_when_it_does_not_fit_beside_the_step(program, clips, monkeypatch):
    assert isinstance(program.loader, ResidentLoader)
    data = sum(table.nbytes for table in jax.tree.leaves(program.resident))
    assert program.step_bytes > data + program.resident["box_features"].nbytes

    def step_bytes(self):
        return {ResidentLoader: 4 * data, ShardedLoader: 2 * data}.get(type(self.loader), data)

    monkeypatch.setattr(programs.Program, "step_bytes", property(step_bytes))
    for limit, kind in (
        (5 * data, ResidentLoader),
        (3 * data, ShardedLoader),
        (data + 1, StreamedLoader),
    ):
        monkeypatch.setattr(devices, "memory_limit", lambda limit=limit: limit)
        assert type(placement.training_program(program.task, clips, 1).loader) is kind
    monkeypatch.setattr(devices, "memory_limit", lambda: data // 2)
    with pytest.raises(UserError, match=r"Set train\.accumulate=3"):
        placement.training_program(program.task, clips, 1)
