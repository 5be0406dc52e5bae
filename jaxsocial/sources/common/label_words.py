"""Words for a dataset's labels, and the vectors of those words that a label graph starts from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jaxtyping import Float32

from jaxsocial.data.records import LABEL_VECTORS, Schema
from jaxsocial.errors import UserError
from jaxsocial.runtime.progress import log
from jaxsocial.sources.extras import require_tokenizer
from jaxsocial.sources.tables.table import read_rows

CLIP = "timm/resnet50_clip.openai"
_WORD_FILES = (".txt", ".vec")
_PACKED_FILES = (".zip", ".gz", ".bin")


@dataclass(frozen=True)
class WordOptions:
    """The keys that give labels names and word vectors."""

    label_names: str | None = None  # a file of `label,name` lines
    label_vectors: str | None = None  # a GloVe text file, `clip`, or other CLIP weights


def require_word_model(options: WordOptions) -> None:
    """Checks, before the source is read, that what embeds the labels is installed."""
    source = options.label_vectors
    if source and not source.lower().endswith(_WORD_FILES + _PACKED_FILES):
        require_tokenizer()


def with_words(schema: Schema, options: WordOptions) -> Schema:
    """Returns the schema with its labels renamed, and a table of their vectors for each group."""
    groups, tables = dict(schema.labels), dict(schema.tables)
    for key, group in schema.labels.items():
        if options.label_names:
            names = _renamed(group.names, Path(options.label_names).expanduser())
            groups[key] = replace(group, names=names)
        if options.label_vectors:
            tables[LABEL_VECTORS.format(key)] = _vectors(groups[key].names, options.label_vectors)
    return replace(schema, labels=groups, tables=tables)


def _renamed(labels: Sequence[str], path: Path) -> tuple[str, ...]:
    names: dict[str, str] = {}
    for line, (label, *words) in read_rows(path).items():
        name = " ".join(words)
        if name and names.setdefault(label.casefold(), name) != name:
            raise UserError(f"{path}, line {line}: The label '{label}' has a name already.")
    for label in labels:
        if label.casefold() not in names:
            raise UserError(f"{path} does not name the label '{label}'. Add a line '{label},NAME'.")
    renamed = tuple(names[label.casefold()] for label in labels)
    if len({name.casefold() for name in renamed}) < len(renamed):
        raise UserError(f"{path} gives two labels the same name. Tell them apart.")
    return renamed


def _vectors(names: Sequence[str], source: str) -> Float32[np.ndarray, "labels width"]:
    words = [re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)) for name in names]
    words = [[word.lower() for word in label_words] for label_words in words]
    if all(name.lstrip("-").isdigit() for name in names):
        raise UserError(
            "label_vectors needs words, and the labels are numbers. Add label_names=FILE."
        )
    if source.lower().endswith(_WORD_FILES):
        return _glove(Path(source).expanduser(), names, words)
    if source.lower().endswith(_PACKED_FILES):
        raise UserError(f"label_vectors={source}: Give the unpacked text file, ending in .txt.")
    from jaxsocial.sources.films.embedder import embedder

    towers = embedder(CLIP if source.lower() == "clip" else source)
    vectors = np.concatenate(towers.texts([" ".join(label_words) for label_words in words]))
    # CLIP's texts all point much the same way, and only what is left tells labels apart.
    return vectors - vectors.mean(0) if len(names) > 1 else vectors


def _glove(
    path: Path, names: Sequence[str], words: Sequence[Sequence[str]]
) -> Float32[np.ndarray, "labels width"]:
    """Returns for each label the mean vector of those of its words that the file has."""
    wanted = {word for label_words in words for word in label_words}
    known = _word_vectors(path, wanted)
    for name, label_words in zip(names, words, strict=True):
        if known.keys().isdisjoint(label_words):
            raise UserError(
                f"{path} has no word of the label '{name}'. Give it other words with "
                "label_names=FILE, or use label_vectors=clip."
            )
    if missing := sorted(wanted - known.keys()):
        log.warning(f"{path} lacks these words of the labels: {', '.join(missing[:30])}")
    return np.array(
        [np.mean([known[w] for w in label_words if w in known], 0) for label_words in words]
    )


def _word_vectors(path: Path, wanted: set[str]) -> dict[str, np.ndarray]:
    """Reads the wanted words' vectors in one pass, since the file may hold gigabytes."""
    if not path.is_file():
        raise UserError(f"label_vectors: {path} does not exist.")
    known: dict[str, np.ndarray] = {}
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line, text in enumerate(file, 1):
            spelled, *rest = text.split(None, 1) or [""]
            word = spelled.lower()
            if word not in wanted or (word in known and word != spelled):
                continue
            try:
                vector = np.array("".join(rest).split(), np.float32)
            except ValueError:  # a phrase, such as "at name@domain.com"
                continue
            if line == 1 and word.isdigit() and len(vector) == 1:  # word2vec's count and width
                continue
            width = len(next(iter(known.values()), vector))
            if not 0 < len(vector) == width or not np.isfinite(vector).all():
                raise UserError(
                    f"{path}, line {line}: '{spelled}' needs as many finite numbers as the other "
                    "words."
                )
            known[word] = vector
    return known
