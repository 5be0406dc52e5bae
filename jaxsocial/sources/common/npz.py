"""An .npz file of one clip or of many, read a clip at a time and never unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from jaxsocial.data.records import FEATURE_DTYPES
from jaxsocial.errors import UserError

_SAVED_BFLOAT16 = np.dtype("V2")  # np.savez keeps the bits and forgets the type


class Npz:
    """An .npz file whose `shapes` and `dtypes` are known without reading any values."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, np.dtype[Any]] = {}
        with self._archive() as archive:
            for member in archive.namelist():
                key = member.removesuffix(".npy")
                with archive.open(member) as file:
                    self.shapes[key], _, dtype = _header(file)
                self.dtypes[key] = FEATURE_DTYPES["bfloat16"] if dtype == _SAVED_BFLOAT16 else dtype
                if dtype.hasobject:
                    raise UserError(
                        f"{path}: '{key}' holds Python objects, which are never unpickled. Pad "
                        "ragged arrays, and save text with np.array(..., dtype=str)."
                    )

    def read(self, key: str) -> np.ndarray:
        """Returns a whole array."""
        with self._archive() as archive, archive.open(f"{key}.npy") as file:
            return npy.read_array(file, allow_pickle=False).view(self.dtypes[key])

    def rows(self, key: str) -> Iterator[np.ndarray]:
        """Yields an array along its first axis. `np.load` would hold all of it in memory."""
        with self._archive() as archive, archive.open(f"{key}.npy") as file:
            (count, *shape), fortran_order, dtype = _header(file)
            if fortran_order:
                yield from self.read(key)
                return
            for _ in range(count):
                row = file.read(math.prod(shape) * dtype.itemsize)
                yield np.frombuffer(row, self.dtypes[key]).reshape(shape)

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except UserError:
            raise
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(
                f"{self.path}: Not readable ({error}). Save it with np.savez."
            ) from None


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    major, _ = npy.read_magic(file)
    return (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(file)
