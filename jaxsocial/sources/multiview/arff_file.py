"""Weka's ARFF tables, dense or sparse, whose labels Mulan's XML or MEKA's `-C` names."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from jaxsocial.errors import UserError, unknown
from jaxsocial.runtime.progress import log
from jaxsocial.sources.common.listing import children
from jaxsocial.sources.extras import require
from jaxsocial.sources.multiview.subset import Labels, check_size, labels_from_flags
from jaxsocial.sources.tables.table import read_text

Column = tuple[str, str]  # an attribute, and the nominal value that it flags or else ""
_TRUTH = dict.fromkeys(["1", "1.0", "+1", "true", "t", "yes", "y"], 1)
_TRUTH |= dict.fromkeys(["0", "0.0", "-1", "-1.0", "false", "f", "no", "n"], 0)

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_TOKEN = re.compile(rf"{_QUOTED}|\S+")
_QUOTED_OR_COMMENT = re.compile(rf"({_QUOTED})|\s%.*")
_ATTRIBUTE = re.compile(
    r"""@attribute\s*
    (?P<name> (?P<quote>['"]) (?:\\.|[^\\])*? (?P=quote) | [^\s{'"][^\s{]* )
    (?: \s*\{(?P<values>.*)\}$ | \s+(?P<type>numeric|real|integer|string|date|relational)\b )""",
    re.IGNORECASE | re.VERBOSE,
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
# Weka reads an integer as any number, whereas liac-arff would cut off its fraction.
_TYPES = {"real": "numeric", "integer": "numeric", "date": "string"}


@dataclass(frozen=True)
class Arff:
    """An ARFF table in memory, with an array for each attribute."""

    path: Path
    relation: str
    kinds: dict[str, list[str] | str]  # by attribute: its nominal values, NUMERIC or STRING
    values: dict[str, np.ndarray]  # numbers, or indices of the nominal values; NaN: missing
    aliases: dict[str, str]  # other spellings of attributes' names

    def label_names(self, setting: Sequence[str]) -> list[str]:
        """Returns the attributes that are labels. `setting` is the key `labels`."""
        names, meka = list(self.kinds), re.search(r"-C\s+(-?\d+)", self.relation)
        if len(setting) == 1 and setting[0].lower().endswith(".xml"):
            labels = _xml_labels(Path(setting[0]).expanduser())
        elif len(setting) == 1 and setting[0].isdecimal() and setting[0] not in names:
            labels = names[-int(setting[0]) :]
        elif setting:
            labels = list(setting)
        elif xml := _xml_beside(self.path):
            labels = _xml_labels(xml)
        elif meka:
            labels = names[: int(meka[1])] if int(meka[1]) > 0 else names[int(meka[1]) :]
        elif isinstance(self.kinds[names[-1]], list) and not all(map(self._is_flag, names[-2:])):
            labels = names[-1:]
        else:
            raise UserError(
                f"{self.path}: Say which attributes are labels: labels=FILE.xml, labels=N for "
                "the last N, or labels=NAME,NAME."
            )
        return list(dict.fromkeys(self._attributes(labels, "label")))

    def labels(self, names: Sequence[str]) -> tuple[Labels, tuple[str, ...]]:
        """Returns each sample's classes and all classes, from flags or one attribute's values."""
        names = self._attributes(names, "label")
        if len(names) == 1 and isinstance(kind := self.kinds[names[0]], list):
            codes = self.values[names[0]]
            return [None if np.isnan(n) else (kind[int(n)],) for n in codes], tuple(kind)
        flags = np.stack([self._flags(name) for name in names], 1)
        return labels_from_flags(flags, tuple(names)), tuple(names)

    def columns(self, labels: Sequence[str]) -> list[Column]:
        """Returns the features. A nominal attribute has one for each value, or one if binary."""
        columns = []
        for name, kind in self.kinds.items():
            if name in labels:
                continue
            if kind == "STRING":
                log.info(f"{self.path}: Leaving out the text or date attribute '{name}'.")
            elif isinstance(kind, list):
                columns += [(name, value) for value in (kind[1:] if len(kind) == 2 else kind)]
            else:
                columns.append((name, ""))
        if not columns:
            raise UserError(f"{self.path} has no features beside its labels. Check labels=...")
        return columns

    def features(self, columns: Sequence[Column]) -> np.ndarray:
        """Returns [samples, columns], matched by name, so that files may differ in order."""
        names = self._attributes([name for name, _ in columns], "feature")
        check_size(self.path, len(self.values[names[0]]), len(columns))
        pairs = zip(names, columns, strict=True)
        return np.stack([self._column(name, value) for name, (_, value) in pairs], 1)

    def _column(self, name: str, value: str) -> np.ndarray:
        kind, values = self.kinds[name], self.values[name]
        if kind == "STRING" or isinstance(kind, list) != bool(value):
            wanted = "nominal" if value else "numeric"
            raise UserError(f"{self.path}: '{name}' must be {wanted}, as in the training file.")
        if not value:
            return values
        return np.where(np.isnan(values), values, values == [*kind, value].index(value))

    def _is_flag(self, name: str) -> bool:
        kind = self.kinds[name]
        return isinstance(kind, list) and all(value.lower() in _TRUTH for value in kind)

    def _flags(self, name: str) -> np.ndarray:
        kind, values = self.kinds[name], self.values[name]
        if self._is_flag(name):
            truth = np.array([*(_TRUTH[value.lower()] for value in kind), np.nan])
            return truth[np.nan_to_num(values, nan=-1).astype(int)]
        distinct = set(values[~np.isnan(values)].tolist())
        if kind != "NUMERIC" or not (distinct <= {0, 1} or distinct <= {-1, 1}):
            raise UserError(f"{self.path}: The label '{name}' must be 0 or 1. Check labels=...")
        return values

    def _attributes(self, names: Sequence[str], role: str) -> list[str]:
        """Returns the names as this file spells them, and refuses any that it lacks."""
        spelled = [name if name in self.kinds else self.aliases.get(name, name) for name in names]
        for name in spelled:
            if name not in self.kinds:
                raise unknown(f"{role} attribute", name, self.kinds, str(self.path))
        return spelled


def read_arff(path: Path) -> Arff:
    """Reads a dense or sparse ARFF file. It needs the extra `tables`."""
    require("arff", purpose="Reading ARFF files")
    import arff

    rewriter, line = Rewriter(), 0
    text = [rewriter.rewrite(content) for content in read_text(path).split("\n")]

    def lines() -> Iterator[str]:
        nonlocal line
        for content in text:
            line += 1
            yield content

    # Sparse rows stay sparse while they are read, unless dense ones lie among them.
    rows = [row for row in text if row and row[0] != "@"]
    is_sparse = all(row[0] == "{" for row in rows)
    try:
        table = arff.load(lines(), True, arff.LOD_GEN if is_sparse else arff.DENSE_GEN)
        kinds = dict(zip(rewriter.names, (kind for _, kind in table["attributes"]), strict=False))
        check_size(path, len(rows), len(kinds))
        text_columns = [column for column, kind in enumerate(kinds.values()) if kind == "STRING"]
        values, count = np.zeros((len(rows), len(kinds)), np.float32), 0
        for count, row in enumerate(table["data"], 1):
            for column in text_columns:
                row[column] = 0
            if is_sparse:
                values[count - 1, list(row)] = np.array(list(row.values()), np.float32)
            else:
                values[count - 1] = np.array(row, np.float32)
    except UserError:
        raise
    except (arff.ArffException, ValueError) as error:  # the latter for an unknown escape
        fault = _FAULTS.get(type(error).__name__, _LAYOUT)
        raise UserError(f"{path}, line {line}: {fault}") from None
    if not count:
        raise UserError(f"{path} has no rows below @data.")
    columns = dict(zip(kinds, values[:count].T, strict=True))
    return Arff(path, rewriter.relation, kinds, columns, rewriter.aliases)


_LAYOUT = "Not ARFF: it takes @relation NAME, @attribute lines, @data, and rows without weights."
# By the name of liac-arff's exception.
_FAULTS = {
    "BadAttributeFormat": (
        "Write @attribute NAME TYPE, where TYPE is numeric, string, date or {nominal,values}, and "
        "quote a name that has spaces."
    ),
    "BadAttributeType": "An attribute must be numeric, string, date or {nominal,values}.",
    "BadAttributeName": "An earlier attribute has this name. Rename one.",
    "BadDataFormat": "The row needs one value for each attribute, parted by commas.",
    "BadNominalValue": "A value is not among those that its attribute lists.",
    "BadNumericalValue": "A numeric attribute holds no number. Write ? for a missing value.",
}


def _xml_beside(path: Path) -> Path | None:
    """Finds Mulan's label file: `scene.xml` serves `scene.arff` and `scene-train.arff`."""
    xmls = [file for file in children(path.parent) if file.suffix.lower() == ".xml"]
    named = [file for file in xmls if path.stem.lower().startswith(file.stem.lower())]
    if named:
        return max(named, key=lambda file: len(file.stem))
    return xmls[0] if len(xmls) == 1 and b"<label" in xmls[0].read_bytes() else None


def _xml_labels(path: Path) -> list[str]:
    try:
        elements = ElementTree.parse(path).iterfind(".//{*}label")  # also those of a hierarchy
        labels = [element.get("name", "") for element in elements]
    except (OSError, ElementTree.ParseError) as error:
        raise UserError(f"{path}: Cannot read Mulan's label file ({error}).") from None
    if not labels:
        raise UserError(f'{path} names no labels. Each needs a <label name="...">.')
    return labels


@dataclass
class Rewriter:
    """A rewriter of Weka's syntax into the part of it that liac-arff reads.

    It takes a file's lines in order, and keeps the names that it finds in the header.
    """

    relation: str = ""
    names: list[str] = field(default_factory=list)
    # The names with their backslashes, as some XML files and stored runs have them.
    aliases: dict[str, str] = field(default_factory=dict)

    def rewrite(self, line: str) -> str:
        """Returns the next line as liac-arff can read it."""
        line = line.strip()
        if line.startswith("%"):
            return ""
        if "%" in line:
            line = _QUOTED_OR_COMMENT.sub(r"\1", line).rstrip()
        if not line.startswith("@"):
            return line if line.startswith("{") else _with_commas(line)
        if line.lower().startswith("@relation"):
            self.relation = line[len("@relation") :]
            return "@relation table"
        if line.lower().startswith("@attribute"):
            return f"@attribute {self._attribute(line)}"
        return line

    def _attribute(self, line: str) -> str:
        """Returns the declaration under a plain name, which a repeated attribute shares."""
        match = _ATTRIBUTE.match(line)
        if not match:
            return "@"  # liac-arff reports it
        name = match["name"]
        if match["quote"]:
            name = re.sub(r"\\(.)", lambda char: _ESCAPES.get(char[1], char[1]), name[1:-1])
            self.aliases[match["name"].strip("'\"")] = self.aliases[match["name"][1:-1]] = name
        self.names.append(name)
        if match["type"]:
            kind = _TYPES.get(match["type"].lower(), match["type"])
        else:
            kind = f"{{{_with_commas(match['values'].strip())}}}"
        return f"_{name.encode().hex()} {kind}"


def _with_commas(values: str) -> str:
    """Puts commas between values, which Weka also separates by tabs or spaces."""
    return values if "," in values else ",".join(_TOKEN.findall(values))
