"""The film tagger's title accuracy, beside plain rules that are computed here in NumPy.

python -m benchmarks.film_tagger stand-in films/ --work DIR [--preset NAME] [key=value ...]
python -m benchmarks.film_tagger catalogue films/netflix_titles.csv --work DIR

Every run trains on clean names. It is tested on clean names, and with a third of them wrong.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.sparse import csr_array

import jaxsocial
from benchmarks.film_stand_in import WRONG, write_samples
from jaxsocial.data.batch import Batch
from jaxsocial.data.loading.sampler import BatchIndices
from jaxsocial.data.records import Views
from jaxsocial.data.store import Dataset
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.models.base import Params
from jaxsocial.prediction.batching import RecordBatcher

BATCH = 64
Figures = dict[tuple[str, str], float]  # by the samples, and the way of answering


class Scorer:
    """Answers with a run's model, and counts names for the plain rules."""

    def __init__(self, run: Path) -> None:
        self.model = model = jaxsocial.load(run)
        cast, starts = (model.spec.schema.tables[name] for name in ("cast", "cast_starts"))
        self.casts = csr_array((np.ones(len(cast), int), cast, starts)).tocsc()
        self._batcher = RecordBatcher(model.spec, model.config.data, model.backend.dtype)

        @jax.jit
        def answer(params: Params, batch: Batch) -> tuple[Any, dict]:
            outputs = model.apply(params, batch)
            return outputs["scores"]["title"], outputs["measured"]["answers"]

        self._answer = answer

    def infer(self, records: list[Views]) -> tuple[np.ndarray, dict]:
        """Returns each record's ten best titles, and the answers of the model's parts."""
        indices = BatchIndices(np.arange(BATCH, dtype=np.int32), np.zeros(BATCH, np.uint32))
        batches = []
        for start in range(0, len(records), BATCH):
            arrays = self._batcher.pad(records[start : start + BATCH], indices)
            batches.append(self._answer(self.model.params, self._batcher.dense(arrays, indices)))
        scores, parts = jax.tree.map(lambda *x: np.concatenate(x)[: len(records)], *batches)
        best = scores.classes if isinstance(scores, Ranked) else np.argsort(-scores)[:, :10]
        return best, parts

    def hits(self, record: Views) -> tuple[np.ndarray, np.ndarray]:
        """For each title: how many of the actors seen its cast holds, and whether that is all."""
        actors = record.ids.get("actors", [])
        hits = self.casts[:, actors].sum(1)
        return hits, hits == len(actors)


def of_stand_in(args: argparse.Namespace, seed: int, run: Path) -> Figures:
    data, table = (
        args.work / f"samples{seed}",
        write_samples(args.source, args.work, seed, args.unshown),
    )
    jaxsocial.prepare("films", **table, out=data, overwrite=True)
    jaxsocial.train(args.preset, *args.settings, seed=seed, data=data, out=run, overwrite=True)
    dataset, scorer = Dataset(data), Scorer(run)
    rows = np.flatnonzero(dataset.index.split == args.split)
    records = [dataset[row] for row in rows]
    candidates, _ = scorer.infer([replace(record, ids={}) for record in records])
    best, parts = scorer.infer(records)
    kept = [
        own[scorer.hits(r)[1][own].argmax()] for own, r in zip(candidates, records, strict=True)
    ]
    answers = {
        "stage 1": candidates[:, 0],
        "plain rule": kept,  # the best candidate that holds them all, or else the best
        "most names": parts["rule"],  # of all titles; stage 1 breaks ties
        "evidence": parts["evidence"],
        "both stages": best[:, 0],
    }
    truth = np.array([record.labels["title"][0] for record in records])
    kinds = np.array([name.rpartition(" ")[0] for name in dataset.index.name[rows]])
    return {
        (kind, way): (own == truth)[kinds == kind].mean()
        for kind in sorted(set(kinds))
        for way, own in answers.items()
    }


def of_catalogue(args: argparse.Namespace, seed: int, run: Path) -> Figures:
    """Where a rule keeps several titles, it scores what a random one of them would on average."""
    data = {kind: args.work / f"catalogue{seed}_{kind}" for kind in ("clean", "wrong")}
    for out, wrong in zip(data.values(), (0, WRONG), strict=True):
        jaxsocial.prepare(
            "films", args.source, out=out, overwrite=True, split_seed=seed, wrong=wrong
        )
    settings = args.preset, *args.settings
    jaxsocial.train(*settings, seed=seed, data=data["clean"], out=run, overwrite=True)
    scorer, figures = Scorer(run), {}
    for kind, path in data.items():
        dataset = Dataset(path)
        records = [dataset[row] for row in np.flatnonzero(dataset.index.split == args.split)]
        truth, rules = np.array([record.labels["title"][0] for record in records]), []
        for record, title in zip(records, truth, strict=True):
            hits, holds_all = scorer.hits(record)
            rules.append(
                [kept[title] / max(kept.sum(), 1) for kept in (holds_all, hits == hits.max())]
            )
        figures[kind, "plain rule"], figures[kind, "most names"] = np.mean(rules, axis=0)
        best, parts = scorer.infer(records)
        figures[kind, "evidence"] = (parts["evidence"] == truth).mean()
        figures[kind, "corrector"] = (best[:, 0] == truth).mean()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("stand-in", "catalogue"))
    parser.add_argument("source", type=Path)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--work", type=Path, required=True, help="keeps CLIP's embeddings")
    parser.add_argument("--preset")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--unshown", type=float, default=0.0, help="share of titles never trained")
    args = parser.parse_intermixed_args()
    alone = args.task == "catalogue"
    args.preset = args.preset or f"film_tagger/{'corrector' if alone else 'default'}"

    results = defaultdict(list)
    for seed in range(args.seeds):
        figures = (of_catalogue if alone else of_stand_in)(args, seed, args.work / f"run{seed}")
        for key, accuracy in figures.items():
            results[key].append(100 * accuracy)
    for (kind, way), values in results.items():
        spread = f"+- {np.std(values, ddof=1):.1f}" if len(values) > 1 else ""
        print(f"{kind:14} {way:12} {np.mean(values):5.1f} {spread:8} {np.round(values, 1)}")


if __name__ == "__main__":
    main()
