"""A sixth model, whose answers can be worked out by hand from where the boxes are."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import jaxsocial
from jaxsocial.data.records import LabelGroup
from jaxsocial.data.store import write_dataset
from jaxsocial.extract.config import extraction_config
from jaxsocial.extract.given import given_scene
from jaxsocial.models.base import LossTerm, Model
from jaxsocial.models.figures import Bars, Edges, Graph, Matrix, Node, Weights
from jaxsocial.sources.common.annotated import Annotated, annotated_contents

SIZE = (64, 48)
LEFT, RIGHT, NEAR, FAR = "左边", "=right", "<script>near</script>", "far & away"
GROUPS = {
    "side": LabelGroup((LEFT, RIGHT), False),
    "own side": LabelGroup((LEFT, RIGHT), False, "person"),
    "gap": LabelGroup((NEAR, FAR), False, "pair"),
}


class Ruler(Model):
    """`RIGHT` scores the left edge as a share of the width, and `FAR` the gap between two."""

    levels = ("clip", "person", "pair")

    @nn.compact
    def __call__(self, batch, context):
        x = jnp.where(batch.mask, batch.boxes[..., 0] / batch.size[:, :1, None], 0)
        ends = (jnp.take_along_axis(x, batch.pairs[..., end].clip(0), -1) for end in (0, 1))
        shares = {
            "side": x.sum((1, 2)) / batch.mask.sum((1, 2)).clip(1),
            "own side": x,
            "gap": abs(next(ends) - next(ends)),
        }
        scores = {
            name: jnp.stack([1 - shares[name], shares[name]], -1)
            for name in self.spec.schema.labels
        }
        halves = jnp.stack([x < 0.5, x >= 0.5, x < 0.5], axis=2) & batch.mask[:, :, None]
        unused = self.param("unused", nn.initializers.ones, ()) * jnp.ones(len(x))
        return {"scores": scores, "groups": {"halves": halves}, "x": x, "unused": unused}

    @nn.nowrap
    def loss(self, outputs, batch, context):
        return {"unused": LossTerm(outputs["unused"] ** 2, 1.0 * (batch.example >= 0))}

    @classmethod
    def explain(cls, config, spec, example):
        x = example.outputs["x"]
        gaps = abs(x[..., None] - x[:, None])
        nodes = [Node("<b>甲</b>", "one", 0.5), Node("乙", "other"), Node("丙", "other")]
        return [
            Edges("Nearness", 1 - gaps),
            Weights("<i>Rightness</i>", x),
            *(Weights("Others", x, pair=p) for p in np.flatnonzero(example.pairs[0, :, 0] >= 0)),
            Matrix("Gaps", gaps),
            Bars("Counts", {"boxes": float(example.mask.sum()), "sound": None}),
            Graph("Evidence", nodes, [(0, 1, 1.0)]),
        ]


def box(x):
    return [x, 10, x + 8, 40]


def train(folder, frames, groups):
    """On clips of two people, at 8 and 48, in these source frames."""
    count = len(frames)
    labels = {"side": np.array([True, False]), "own side": np.tile(np.int32([0, 1]), count)}
    labels["gap"] = np.ones(count, np.int32)
    scene = given_scene(
        SIZE,
        frames,
        np.arange(count).repeat(2),
        [box(8), box(48)] * count,
        track=[4, 7] * count,
        pairs=np.arange(2 * count),
        labels={name: labels[name] for name in groups},
    )
    clips = [Annotated(f"clip{n}", "train", "", scene) for n in range(2)]
    config = extraction_config({"pixels": False, "fps": 10})
    contents = annotated_contents(clips, {name: GROUPS[name] for name in groups}, config)
    write_dataset(folder / "data", contents.schema, contents.entries([0, 1]), total=2)
    (folder / "ruler.yaml").write_text("model: {name: ruler}\ntrain: {steps: 1, batch_size: 4}")
    jaxsocial.train(folder / "ruler.yaml", data=folder / "data", out=folder / "run")
    return jaxsocial.load(folder / "run")


def write_boxes(path, rows):
    """Each row is a file's name, a frame from 0, a track and a left edge."""
    lines = [",".join(map(str, [name, frame, track, *box(x)])) for name, frame, track, x in rows]
    path.write_text("\n".join(["path,frame,track,x1,y1,x2,y2", *lines]), encoding="utf-8")
    return path
