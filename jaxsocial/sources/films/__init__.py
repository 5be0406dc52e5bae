"""The format `films`: samples of films and series, and a catalogue of their casts."""

from jaxsocial.sources.films.dataset import read
from jaxsocial.sources.films.inputs import INPUT_SUFFIXES, describe_inputs, read_inputs

__all__ = ["INPUT_SUFFIXES", "describe_inputs", "read", "read_inputs"]
