"""Builds a stand-in for the film tagger's private data, from posters and Wikipedia's extracts.

A title's poster is cut into six pieces that do not overlap, and its extract into sentences without
the words of its title or of any genre. No piece or sentence is in two splits. Nobody's face is
recognised: the actors seen are drawn at random from the title's cast.
"""

import json
import re
from pathlib import Path

import numpy as np
from PIL import Image

from jaxsocial.extract.decode import Clip
from jaxsocial.sources.films.embedder import Embedder
from jaxsocial.sources.films.options import FilmOptions

CATALOGUE = "movies-2010s.json"
COLUMNS, ROWS = 2, 3
SPLITS = ("test", "validation", "train", "train", "train", "train")  # of a title's pieces
WITH_TEXT = (2, 0, 1, 3, 4, 5)  # the order in which they get a sentence, while there are any
DRAWS = 4  # of the actors seen, for each piece that is not trained on
WRONG = 1 / 3


def films_with_posters(folder: Path) -> list[dict]:
    """Wikipedia's entries of 2014 to 2016 that have a poster, with its first genre."""
    entries = json.loads((folder / CATALOGUE).read_text("utf-8"))
    recent = {e["title"].casefold(): e for e in entries if 2014 <= e["year"] <= 2016}
    films = {}
    for block in (folder / "posters_2015.txt").read_text("utf-16").split("\n}")[:-1]:
        facts = dict(re.findall(r'"(\w+)" : "(.*)"', block))
        poster, key = folder / "posters_2015" / f"{facts['imdbID']}.jpg", facts["Title"].casefold()
        if key in recent and poster.exists():
            own = {"poster": poster, "genre": facts["Genre"].split(",")[0]}
            films.setdefault(key, recent[key] | own)
    genres = [g for e in entries for g in e["genres"]] + [f["genre"] for f in films.values()]
    genres += ["biographical", "romantic", "comedic", "dramatic"]
    return [film | {"sentences": _sentences(film, genres)} for film in films.values()]


def _sentences(film: dict, genres: list[str]) -> list[str]:
    words = set(re.findall(r"\w+", " ".join([film["title"], *genres]).casefold()))
    sentences = re.split(r"(?<=[a-z0-9)]{2}[.!?])\s+", film.get("extract", ""))
    kept = (re.sub(r"\w+", lambda w: w[0] * (w[0].casefold() not in words), s) for s in sentences)
    return [" ".join(sentence.split()) for sentence in kept if re.search(r"\w", sentence)]


def embeddings(films: list[dict], work: Path) -> dict[str, np.ndarray]:
    """CLIP's, of all pieces and all sentences in order. They are made once, and kept in `work`."""
    file = work / "embeddings.npz"
    if not file.exists():
        paths = []
        (work / "pieces").mkdir(parents=True, exist_ok=True)
        for film in films:
            poster = Image.open(film["poster"]).convert("RGB")
            width, height = poster.width // COLUMNS, poster.height // ROWS
            for row, column in np.ndindex(ROWS, COLUMNS):
                paths.append(work / "pieces" / f"{film['poster'].stem}_{row}{column}.png")
                x, y = column * width, row * height
                poster.crop((x, y, x + width, y + height)).save(paths[-1], compress_level=1)
        clip, texts = Embedder(FilmOptions().clip), [s for f in films for s in f["sentences"]]
        made = {"text": clip.texts(texts), "image": clip.pictures([Clip(p) for p in paths], 1)}
        np.savez(file, **{view: np.concatenate(own) for view, own in made.items()})
    return dict(np.load(file))


def write_samples(folder: Path, work: Path, seed: int, unshown: float = 0.0) -> dict[str, Path]:
    """The table, and the files of embeddings, as arguments of `prepare films`.

    The `seed` deals out pieces, sentences and actors. A held-out sample comes with clean names
    and again with a third of them wrong; training samples are clean. A share `unshown` of the
    titles has only test samples.
    """
    films, random = films_with_posters(folder), np.random.default_rng(seed)
    embedded, first = embeddings(films, work), 0
    catalogue = json.loads((folder / CATALOGUE).read_text("utf-8"))
    everyone = sorted({name for entry in catalogue for name in entry["cast"]})
    hidden = random.permutation(len(films))[: round(unshown * len(films))]
    rows, images, texts = [], [], []
    for number, film in enumerate(films):
        own = list(first + random.permutation(len(film["sentences"])))
        first += len(own)
        sentences = dict(zip(WITH_TEXT, own, strict=False))
        for place, piece in enumerate(random.permutation(len(SPLITS))):
            split, sentence = SPLITS[place], sentences.get(place)
            if number in hidden and split != "test":
                continue
            for draw in range(1 if split == "train" else DRAWS):
                seen = random.permutation(film["cast"])[: random.integers(4)].tolist()
                mistaken = [random.choice(everyone) if random.random() < WRONG else a for a in seen]
                kinds = {"clean": seen} | ({} if split == "train" else {"wrong": mistaken})
                for kind, actors in kinds.items():
                    name = f"{kind} {'unshown' if number in hidden else 'shown'} {number}"
                    labels = {key: film[key] for key in ("title", "year", "genre")}
                    row = {"name": f"{name}.{piece}.{draw}", "split": split, "actors": actors}
                    rows.append(row | labels)
                    images.append(embedded["image"][number * len(SPLITS) + piece])
                    texts.append(
                        images[-1] * np.nan if sentence is None else embedded["text"][sentence]
                    )
    files = {key: work / f"{key}.npy" for key in ("image_embeddings", "text_embeddings")}
    for file, vectors in zip(files.values(), (images, texts), strict=True):
        np.save(file, np.stack(vectors))
    (work / "samples.json").write_text(json.dumps(rows))
    return {"source": work / "samples.json", "catalogue": folder / CATALOGUE, **files}
