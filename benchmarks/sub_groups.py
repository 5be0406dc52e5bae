"""How well the sub-groups of MSIR runs agree with Social-CAD's groups, on the test sequences.

python -m benchmarks.sub_groups RUN... --annotations collective/social_CAD

Agreement is the share of a sub-group's other members who are in the true group of its centre. It is
taken over the people who have a companion, in the middle frame of each clip.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from jaxsocial.data.folds import stored_splits
from jaxsocial.data.store import Dataset
from jaxsocial.runs.run import Run
from jaxsocial.sources.public.collective import annotation_files, read_sequence
from jaxsocial.training.evaluate import Evaluator


def nearest(boxes: np.ndarray, size: int) -> np.ndarray:
    """Returns a mask whose row a marks the `size` people whose centres are nearest to a's."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    distances = np.linalg.norm(centres[:, None] - centres, axis=-1)
    return distances.argsort(1).argsort(1) < size


def agreement(members: np.ndarray, group: np.ndarray) -> list[float]:
    """Returns the agreement for each person who has a companion."""
    others = ~np.eye(len(group), dtype=bool)
    together, members = (group[:, None] == group) & others, members & others
    centres = together.any(1)
    return list((members & together)[centres].sum(1) / members[centres].sum(1))


def measure(run: Run, annotations: Path) -> dict[str, float]:
    """Returns the mean agreement of the run's sub-groups, of nearest neighbours and of anyone."""
    dataset, files = Dataset(run.dataset_path), annotation_files(annotations)
    rows = stored_splits(dataset.index)["test"]
    sequences = {n: read_sequence(files[int(n)]) for n in set(dataset.index.group[rows])}
    sub_groups = Evaluator(run, dataset, explain=True).infer(rows)["outputs"]["groups"]
    agreements, middle = defaultdict(list), run.spec.frames // 2
    for example, row in enumerate(rows):
        # A frame's people fill its slots in the reader's order.
        frame = sequences[dataset.index.group[row]][int(dataset.index.name[row].split("/")[1])]
        count = len(frame.group)
        agreements["chance"] += agreement(np.ones((count, count), bool), frame.group)
        for scale, members in sub_groups.items():
            plain = nearest(frame.boxes, int(scale.removeprefix("k=")))
            agreements[f"{scale}, nearest"] += agreement(plain, frame.group)
            agreements[f"{scale}, MSIR"] += agreement(
                members[example, middle, :count, :count], frame.group
            )
    return {name: float(np.mean(values)) for name, values in agreements.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="trained on all frames of Collective's windows")
    parser.add_argument("--annotations", type=Path, required=True)
    args = parser.parse_args()
    results = [measure(Run(path), args.annotations) for path in args.runs]
    columns = {name: [result[name] for result in results] for name in results[0]}
    print(json.dumps(columns, indent=1))


if __name__ == "__main__":
    main()
