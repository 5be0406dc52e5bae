"""How one kind of record becomes arrays, for both loaders."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxsocial.config.schema import DataConfig
from jaxsocial.core.rows import Rows
from jaxsocial.data.loading.sampler import BatchIndices
from jaxsocial.data.records import Index, Schema
from jaxsocial.data.spec import BatchSpec

RECORDS = "records"
Tables = dict[str, Any]
Take = Callable[[Array, Array], Rows]  # rows of a table of features, wherever it lies


@dataclass(frozen=True)
class Column:
    """A table with a row for each of `axis`, or an array of each streamed example."""

    dtype: Any
    shape: tuple[int, ...] = ()
    axis: str = RECORDS
    features: bool = False  # large: uploaded in pieces, may be sharded, and its memory is reused


@dataclass
class Collator(ABC):
    source: Schema  # of the records, whose classes may lie in another order than the run's
    spec: BatchSpec
    config: DataConfig
    compute_dtype: Any

    @abstractmethod
    def counts(self, index: Index) -> dict[str, np.ndarray]:
        """Each record's rows along each axis of `tables`."""

    @abstractmethod
    def tables(self) -> dict[str, Column]: ...

    @abstractmethod
    def pack(self, records: Sequence[Any], first: dict[str, int]) -> dict[str, list[np.ndarray]]:
        """The rows of `tables`, in pieces, for records that begin at row `first` of each axis."""

    @abstractmethod
    def gather(self, tables: Tables, row: Array, plan: BatchIndices, take: Take) -> Any:
        """The batch of the records at `row`."""

    @abstractmethod
    def streamed(self) -> dict[str, Column]: ...

    @abstractmethod
    def fill(self, arrays: Tables, record: Any, seed: np.ndarray) -> None:
        """Writes one example's `streamed` arrays, which but for features begin as zeros."""

    @abstractmethod
    def assemble(self, arrays: Tables, plan: BatchIndices) -> Any:
        """The batch of streamed examples."""

    def varies(self, index: Index) -> bool:
        """Whether an example's seed changes what is gathered for it."""
        return False

    def augmented(self, batch: Any) -> Any:
        return batch
