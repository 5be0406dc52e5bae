"""The named arrays of a .mat or .npz file. Nothing is ever unpickled."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import io, sparse

from jaxsocial.errors import UserError
from jaxsocial.sources.common.assign_splits import SPLIT_NAMES
from jaxsocial.sources.common.npz import Npz
from jaxsocial.sources.extras import require
from jaxsocial.sources.multiview.subset import check_size

Arrays = dict[str, Any]  # an array of numbers or text, or for a cell array a list of those
Variable = tuple[tuple[str, ...], Any]  # an array's name, after those of the structs around it


def read_arrays(path: Path) -> Arrays:
    """Returns the arrays of a .mat or .npz file. MATLAB 7.3 needs the extra `tables`."""
    if path.suffix.lower() == ".npz":
        file = Npz(path)
        return {key: file.read(key) for key in file.shapes}
    try:
        if io.matlab.matfile_version(path)[0] == 2:
            return _hdf5(path)
        return _named(_variables(path, io.loadmat(path)))
    except (UserError, PermissionError):
        raise
    except (io.matlab.MatReadError, OSError, ValueError, LookupError, TypeError, zlib.error) as e:
        raise UserError(f"{path}: Not a readable MATLAB file ({e}). Save it again.") from None


def _named(variables: Iterable[Variable]) -> Arrays:
    """Names the arrays. A struct's field keeps its name, unless that is taken or in a split."""
    entries = list(variables)
    # One struct around everything tells nothing apart.
    while len(outer := {names[0] for names, _ in entries}) == 1 and not _has_split(outer):
        if any(len(names) == 1 for names, _ in entries):
            break
        entries = [(names[1:], value) for names, value in entries]
    uses = Counter(names[-1] for names, _ in entries)
    return {
        "_".join(names) if _has_split(names) or uses[names[-1]] > 1 else names[-1]: value
        for names, value in entries
    }


def _has_split(names: Iterable[str]) -> bool:
    return any(name.lower() in SPLIT_NAMES for name in names)


def _variables(
    path: Path, variables: dict[str, Any], structs: tuple[str, ...] = ()
) -> Iterator[Variable]:
    for key, value in variables.items():
        if key.startswith("__") or not hasattr(value, "dtype"):
            continue
        if value.dtype.names and value.size == 1:
            fields = dict(zip(value.dtype.names, value.item(), strict=True))
            yield from _variables(path, fields, (*structs, key))
        else:
            yield (*structs, key), _value(path, value)


def _value(path: Path, value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == object:
        return _cells([_value(path, cell) for cell in value.ravel()])
    return _dense(path, value)


def _dense(path: Path, value: Any) -> np.ndarray:
    if not sparse.issparse(value):
        return np.asarray(value)
    check_size(path, *value.shape)
    return value.astype(np.float32).toarray()


def _cells(cells: list[Any]) -> Any:
    """Turns a cell array of texts into one array, and leaves any other as a list."""
    if all(not isinstance(cell, list) and cell.dtype.kind == "U" for cell in cells):
        return np.array(["".join(cell.ravel()) for cell in cells], str)
    return cells


def _hdf5(path: Path) -> Arrays:
    """Reads version 7.3, which stores each array transposed, and cells as references."""
    require("h5py", purpose="Reading MATLAB 7.3 files")
    import h5py

    def value(node: Any) -> Any:
        if "MATLAB_sparse" in node.attrs:
            shape = int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
            parts = tuple(np.asarray(node.get(key, ())) for key in ("data", "ir", "jc"))
            return _dense(path, sparse.csc_array(parts, shape))
        if isinstance(node, h5py.Group) or node.attrs.get("MATLAB_empty"):
            return np.zeros((0, 0))
        array = node[()].T
        if array.dtype == object:
            return _cells([value(node.file[cell]) for cell in array.ravel()])
        if node.attrs.get("MATLAB_class") == b"char":
            return np.array(["".join(map(chr, row)) for row in array])
        return array

    def variables(group: Any, structs: tuple[str, ...] = ()) -> Iterator[Variable]:
        for key in group:
            # A link could lead to another file.
            if not key.startswith("#") and isinstance(group.get(key, getlink=True), h5py.HardLink):
                if group[key].attrs.get("MATLAB_class") == b"struct":
                    yield from variables(group[key], (*structs, key))
                else:
                    yield (*structs, key), value(group[key])

    with h5py.File(path) as file:
        return _named(variables(file))
