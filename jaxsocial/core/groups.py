"""Rows that are sorted into groups, such as boxes by frame."""

import numpy as np
from jaxtyping import Int


def rank_in_group(groups: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    """Returns each row's position within its group, given ascending group numbers.

    >>> rank_in_group(np.array([0, 0, 2, 2, 2, 5])).tolist()
    [0, 1, 0, 1, 2, 0]
    """
    return np.arange(len(groups)) - np.searchsorted(groups, groups)
