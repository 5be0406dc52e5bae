"""A small dataset and config of the whole model."""

from tests.data import ragged
from tests.training.tiny import TINY

CONFIG = "msgrm/demo", TINY | {"model.inputs": "both"}


def dataset(path):
    return ragged.write(path, ragged.entries())
