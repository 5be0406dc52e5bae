"""The graph of titles and actors, as two sparse lists. No array has a cell for every pair."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

Actors = Int32[Array, "batch actors"]  # -1: none
Titles = Int32[Array, "batch titles"]  # -1: none


def catalogue_arrays(tables: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Beside each title's cast, each actor's titles in ascending order, with the billing there."""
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
    return {name: own.astype(np.int32) for name, own in arrays.items()}


@dataclass(frozen=True)
class Catalogue:
    arrays: Mapping[str, Any]  # `catalogue_arrays`, on the device
    titles: int
    actors: int
    largest_cast: int
    longest: np.ndarray  # the lengths of the longest filmographies, in descending order

    @classmethod
    def of(cls, tables: Mapping[str, np.ndarray], buffers: Mapping[str, Any]) -> "Catalogue":
        sizes, lengths = np.diff(tables["cast_starts"]), np.sort(np.bincount(tables["cast"]))
        return cls(buffers, len(sizes), len(tables["actors"]), int(sizes.max()), lengths[::-1])

    def cast_of(self, titles: Array) -> tuple[Array, Array]:
        """Where each title's actors begin in `cast`, and how many they are."""
        return _span(self.arrays["cast_starts"], titles)

    def films_of(self, actors: Array) -> tuple[Array, Array]:
        return _span(self.arrays["film_starts"], actors)

    def rarest_first(self, actors: Actors) -> Actors:
        """In an order that does not depend on the one given."""
        lengths = jnp.where(actors >= 0, self.films_of(actors)[1], self.titles + 1)
        return jnp.take_along_axis(actors, jnp.lexsort((actors, lengths)), axis=-1)

    def billing(self, titles: Titles, actors: Actors) -> Int32[Array, "batch titles actors"]:
        """Each actor's place in each title's cast, or -1: a binary search of the filmography."""
        films, wanted = self.arrays["films"], titles[:, :, None]
        start, length = (x[:, None] for x in self.films_of(actors))
        at = start
        for bit in reversed(range(int(self.longest[0] - 1).bit_length())):
            further = jnp.minimum(at + (1 << bit), start + length - 1)
            at = jnp.where(take(films, further) <= wanted, further, at)
        found = (length > 0) & (take(films, at) == wanted)
        return jnp.where(found, take(self.arrays["billing"], at), -1)

    def gather(
        self, offered: Titles, actors: Actors, reach: int
    ) -> tuple[Titles, Int32[Array, "batch titles actors"]]:
        """The `offered` titles and the actors' own, each once, with their `billing`.

        The filmographies are listed in the actors' order, as far as `reach`.
        """
        place = jnp.arange(min(reach, self.longest[: actors.shape[1]].sum()))[None]
        start, length = self.films_of(actors)
        end = length.cumsum(-1)
        owner = (place[..., None] >= end[:, None]).sum(-1)
        shift = jnp.take_along_axis(start + length - end, owner, axis=-1, mode="clip")
        listed = jnp.where(place < end[:, -1:], take(self.arrays["films"], place + shift), -1)

        titles = jnp.concatenate([offered, listed], axis=1)
        billing = self.billing(titles, actors)
        earlier = jnp.arange(actors.shape[1])[None, None] < owner[..., None]
        repeated = ((billing[:, offered.shape[1] :] >= 0) & earlier).any(-1)
        repeated |= (listed[:, :, None] == offered[:, None]).any(-1)
        titles = jnp.concatenate([offered, jnp.where(repeated, -1, listed)], axis=1)
        return titles, jnp.where(titles[..., None] >= 0, billing, -1)


def distinct(numbers: Int32[Array, "batch count"]) -> Int32[Array, "batch count"]:
    """With -1 for each that a row has had before."""
    earlier = jnp.tri(numbers.shape[1], k=-1, dtype=bool)[None]
    return jnp.where(((numbers[:, :, None] == numbers[:, None]) & earlier).any(-1), -1, numbers)


def take(table: Array, places: Array) -> Array:
    """For places out of range, such as -1, some row that the caller masks."""
    return jnp.take(table, places, axis=0, mode="clip")


def _span(starts: Array, rows: Array) -> tuple[Array, Array]:
    start = take(starts, rows)
    return start, take(starts, rows + 1) - start  # both are the first for -1
