"""The graph of titles and actors, as two sparse lists. No array has a cell for every pair."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

Actors = Int32[Array, "batch actors"]  # -1: none
Titles = Int32[Array, "batch titles"]  # -1: none
Billing = Int32[Array, "batch titles actors"]  # an actor's position in a cast; -1: not in it


def catalogue_arrays(tables: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns each title's cast, and each actor's titles in ascending order with their billing."""
    cast, starts = tables["cast"], tables["cast_starts"]
    sizes = np.diff(starts)
    title = np.repeat(np.arange(len(sizes)), sizes)
    by_actor = np.argsort(cast, kind="stable")
    arrays = {
        "cast": cast,
        "cast_starts": starts,
        "with_cast": np.flatnonzero(sizes),
        "films": title[by_actor],
        "film_starts": np.cumsum([0, *np.bincount(cast, minlength=len(tables["actors"]))]),
        "billing": (np.arange(len(cast)) - starts[title])[by_actor],
    }
    return {name: array.astype(np.int32) for name, array in arrays.items()}


class Subgraph(NamedTuple):
    """The nodes of one sample. Titles are the first tokens, and actors the rest."""

    titles: Titles
    actors: Actors
    billing: Billing

    @property
    def mask(self) -> Bool[Array, "batch tokens"]:
        """Whether a token is a node, and not padding."""
        return jnp.concatenate([self.titles, self.actors], axis=1) >= 0

    @property
    def adjacency(self) -> Bool[Array, "batch tokens tokens"]:
        """The edges, which join a title to the actors of its cast."""
        _, titles, actors = self.billing.shape
        upper = jnp.pad(self.billing >= 0, [(0, 0), (0, actors), (titles, 0)])
        return upper | upper.mT


@dataclass(frozen=True)
class Catalogue:
    """Looks up casts and filmographies inside a compiled step."""

    arrays: Mapping[str, Array]  # `catalogue_arrays`, on the device
    titles: int
    actors: int
    largest_cast: int
    filmography_lengths: np.ndarray  # in descending order

    @classmethod
    def of(cls, tables: Mapping[str, np.ndarray], buffers: Mapping[str, Array]) -> "Catalogue":
        """Returns the catalogue of a dataset's `tables`, whose arrays are among `buffers`."""
        sizes, lengths = np.diff(tables["cast_starts"]), np.sort(np.bincount(tables["cast"]))
        return cls(buffers, len(sizes), len(tables["actors"]), int(sizes.max()), lengths[::-1])

    def cast_of(self, titles: Array) -> tuple[Array, Array]:
        """Returns where each title's actors begin in `cast`, and their number."""
        return _span(self.arrays["cast_starts"], titles)

    def films_of(self, actors: Array) -> tuple[Array, Array]:
        """Returns where each actor's titles begin in `films`, and their number."""
        return _span(self.arrays["film_starts"], actors)

    def rarest_first(self, actors: Actors) -> Actors:
        """Sorts actors by their number of titles, so that the order they came in has no effect."""
        lengths = jnp.where(actors >= 0, self.films_of(actors)[1], self.titles + 1)
        return jnp.take_along_axis(actors, jnp.lexsort((actors, lengths)), axis=-1)

    def billing(self, titles: Titles, actors: Actors) -> Billing:
        """Returns each actor's position in each title's cast, by binary search of their titles."""
        films, wanted = self.arrays["films"], titles[:, :, None]
        start, length = (x[:, None] for x in self.films_of(actors))
        index = start
        for bit in reversed(range(int(self.filmography_lengths[0] - 1).bit_length())):
            probe = jnp.minimum(index + (1 << bit), start + length - 1)
            index = jnp.where(take(films, probe) <= wanted, probe, index)
        in_cast = (length > 0) & (take(films, index) == wanted)
        return jnp.where(in_cast, take(self.arrays["billing"], index), -1)

    def expand(self, candidates: Titles, actors: Actors, reach: int) -> tuple[Titles, Billing]:
        """Returns the `candidates` and the actors' titles, each once, with their `billing`.

        The filmographies are listed in the actors' order, up to `reach` titles in all.
        """
        index = jnp.arange(min(reach, self.filmography_lengths[: actors.shape[1]].sum()))[None]
        start, length = self.films_of(actors)
        end = length.cumsum(-1)
        owner = (index[..., None] >= end[:, None]).sum(-1)
        shift = jnp.take_along_axis(start + length - end, owner, axis=-1, mode="clip")
        listed = jnp.where(index < end[:, -1:], take(self.arrays["films"], index + shift), -1)

        billing = self.billing(jnp.concatenate([candidates, listed], axis=1), actors)
        earlier = jnp.arange(actors.shape[1])[None, None] < owner[..., None]
        repeated = ((billing[:, candidates.shape[1] :] >= 0) & earlier).any(-1)
        repeated |= (listed[:, :, None] == candidates[:, None]).any(-1)
        titles = jnp.concatenate([candidates, jnp.where(repeated, -1, listed)], axis=1)
        return titles, jnp.where(titles[..., None] >= 0, billing, -1)


def distinct(ids: Int32[Array, "batch count"]) -> Int32[Array, "batch count"]:
    """Replaces each id that came earlier in its row with -1."""
    earlier = jnp.tri(ids.shape[1], k=-1, dtype=bool)[None]
    return jnp.where(((ids[:, :, None] == ids[:, None]) & earlier).any(-1), -1, ids)


def take(table: Array, indices: Array) -> Array:
    """Returns rows of a table. An index out of range, such as -1, gives a row to be masked."""
    return jnp.take(table, indices, axis=0, mode="clip")


def _span(starts: Array, rows: Array) -> tuple[Array, Array]:
    start = take(starts, rows)
    return start, take(starts, rows + 1) - start  # for -1 both are the first, so the length is 0
