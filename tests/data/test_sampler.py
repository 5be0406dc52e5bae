import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest

from jaxsocial.data.loading.sampler import choose_frames, evaluation_plan, shuffled, training_plans
from tests.data.ragged import training_plan


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 64, 65, 1000, 4097])
def test_each_epoch_is_a_permutation(count):
    rows, steps = 3 * np.arange(count) + 1, np.arange(-(-3 * count // 7))
    plan = training_plan(rows, 5, steps, 7)
    epochs = plan.example.ravel()[: 3 * count].reshape(3, count)
    np.testing.assert_array_equal(np.sort(epochs), [rows] * 3)
    assert count < 16 or len({tuple(epoch) for epoch in epochs}) == 3
    assert plan.seed.all()


def test_a_batch_follows_from_the_seed_and_the_step_alone():
    rows = np.arange(50)
    whole = training_plan(rows, 2**32 - 1, np.arange(40), 8)
    alone = training_plan(rows, 2**32 - 1, np.array([31, 4]), 8)
    np.testing.assert_equal(alone, [part[[31, 4]] for part in whole])
    other = training_plan(rows, 0, np.arange(40), 8)
    assert (other.example == whole.example).mean() < 0.1
    assert len(np.unique([whole.seed, other.seed])) == 2 * whole.seed.size


def test_members_planned_together_get_their_own_plans():
    rows, steps = [np.arange(n) + n for n in (1, 16, 17, 300)], np.arange(40).reshape(4, 10) ** 2
    for m, plan in enumerate(training_plans(rows, [3, 3, 0, 9], steps, 5)):
        np.testing.assert_equal(plan, training_plan(rows[m], [3, 3, 0, 9][m], steps[m], 5))


def test_every_example_is_as_likely_in_every_place():
    count, keys = 6, np.arange(6000, dtype=np.uint32)
    for position in range(count):
        counts = np.bincount(shuffled(np.full(len(keys), position), count, keys))
        assert np.abs(counts - 1000).max() < 150  # 5 standard deviations


def test_a_batch_of_a_billion_examples_takes_no_memory_to_speak_of():
    rows = np.broadcast_to(np.int32(7), 10**9)
    tracemalloc.start()
    plan = training_plan(rows, 0, np.array([2**30]), 32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert plan.example.shape == (1, 32) and peak < 100_000


def test_evaluation_takes_each_row_once_and_draws_nothing():
    plan = evaluation_plan(np.array([4, 9, 2]), 2, 2)
    assert plan.example.tolist() == [[4, 9], [2, -1]] and not plan.seed.any()


@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize("frames", [5, 16_384])
def test_numpy_and_jax_choose_the_same_frames(frames, resample):
    stored = np.array([0, 1, 4, 5, 6, 23, 16_384, 100_000] * 2, np.int32)
    seed = np.random.default_rng(0).integers(2**32, size=16, dtype=np.uint32)
    seed[:8] = 0
    chosen = choose_frames(stored, seed, frames, resample=resample)
    on_device = choose_frames(jnp.array(stored), jnp.array(seed), frames, resample=resample)
    np.testing.assert_array_equal(chosen, on_device)
    for count, row in zip(stored.tolist(), chosen, strict=True):
        if count == 0 or (count < frames and not resample):
            assert row.tolist() == [*range(count), *[-1] * (frames - count)]
        else:
            edges = np.arange(frames + 1) * count // frames
            assert ((edges[:-1] <= row) & (row < np.maximum(edges[1:], edges[:-1] + 1))).all()


def test_training_reaches_every_frame_and_evaluation_the_middle_ones():
    seeds = np.arange(200, dtype=np.uint32)
    chosen = choose_frames(np.full(200, 12), seeds, 4, resample=False)
    assert chosen[0].tolist() == [1, 4, 7, 10] and set(chosen.ravel()) == set(range(12))
