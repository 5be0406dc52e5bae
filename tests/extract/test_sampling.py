import numpy as np

from jaxsocial.extract.sampling import canvas, spread


def test_samples_are_distinct_even_and_in_range():
    for total, frames in np.random.default_rng(0).integers(1, 300, (200, 2)):
        numbers = spread(total, frames)
        gaps = np.diff(numbers, prepend=numbers[-1] - total)
        assert len(numbers) == min(total, frames)
        assert numbers[0] >= 0 and numbers[-1] < total
        assert gaps.min() >= 1 and np.ptp(gaps) <= 1


def test_common_frames_get_few_shapes_and_little_stretch():
    sizes = [(width, 900) for width in range(507, 2100)]
    assert len({canvas(size, 480) for size in sizes}) == 4
    stretch = np.array([np.divide(*canvas(size, 480)) / np.divide(*size) for size in sizes])
    assert np.abs(np.log(stretch)).max() < np.log(1.25)
    assert min(canvas((5000, 1), 32)) == 32
