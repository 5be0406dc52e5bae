"""Two small models on views, a plain one and one that uses all of `Model`, and their data."""

from dataclasses import dataclass

import flax.linen as nn
import numpy as np

from jaxsocial.data.records import LabelGroup, Schema, View, Views
from jaxsocial.data.store import Dataset, Entry, write_dataset
from jaxsocial.models.base import EXAMPLES, Model, ModelConfig, Stage

SCHEMA = Schema(
    {"kind": LabelGroup(("a", "b", "c"), False), "tags": LabelGroup(("x", "y"), True)},
    0,
    0,
    "float32",
    views={"画面": View(3, most=2), "sound": View(2)},
    ids={"actors": 2},
    tables={"actors": np.array(["Ann", "博", "Cy"])},
)


def record(number):
    rng = np.random.default_rng(number)
    vectors = {"画面": rng.normal(size=(1 + number % 2, 3)).astype("f4")}
    vectors |= {"sound": rng.normal(size=(1, 2)).astype("f4")} if number % 3 else {}
    labels = {"kind": np.array([min(number % 5, 2)]), "tags": np.flatnonzero(rng.random(2) < 0.5)}
    return Views(vectors, {"actors": np.arange(number % 3)} if number % 3 else {}, labels)


def write(path, count=30):
    entries = [Entry(f"v{n}", "test" if n >= 25 else "train", "", record(n)) for n in range(count)]
    write_dataset(path, SCHEMA, entries, total=count)
    return Dataset(path)


def arrays(count=25):
    """What `Plain` reads of the first records: their inputs, kinds, and tags as 0 or 1."""
    records = list(map(record, range(count)))
    x = np.array([r.vectors["画面"].sum(0) for r in records])
    tags = np.array([np.isin([0, 1], r.labels["tags"]) for r in records], "f4")
    return x, np.array([r.labels["kind"][0] for r in records]), tags


@dataclass(frozen=True)
class ToyConfig(ModelConfig):
    coupled: bool = False


@dataclass(frozen=True)
class PlainConfig(ModelConfig):
    width: int = 4


class Plain(Model):
    Config = PlainConfig
    reads_views = True
    param_groups = ("body", "head")

    @nn.compact
    def __call__(self, batch, context):
        x = nn.tanh(nn.Dense(self.config.width, name="body")(batch.vectors["画面"].sum(1)))
        classes = sum(len(group.names) for group in self.spec.schema.labels.values())
        return {"logits": self.split_logits(nn.Dense(classes, name="head")(x)), "embedding": x}


class Toy(Model):
    Config = ToyConfig
    reads_views = True
    param_groups = ("first", "second", EXAMPLES)

    @nn.compact
    def __call__(self, batch, context):
        x = batch.vectors["画面"].sum(1) + (context.state if context.training else 0)
        if self.config.coupled and context.training:
            is_real = context.all_gather(batch.example >= 0)
            x -= context.all_gather(x).sum(0, where=is_real[:, None]) / 7
        logits = nn.Dense(3, name="first")(x) + nn.Dense(3, name="second")(x)
        return {"logits": {"kind": logits + context.buffers["prior"]}, "embedding": x}

    @classmethod
    def stages(cls, config):
        first = Stage(1, frozen=("second",), update_order=((EXAMPLES,),))
        return first, Stage(2, frozen=("first", EXAMPLES))

    @classmethod
    def fit(cls, config, spec, labels, records):
        return {"prior": np.log1p(labels["kind"].sum(0), dtype="f4")}

    @classmethod
    def sample_weights(cls, config, labels):
        return labels["kind"] @ (1 / labels["kind"].sum(0))

    @classmethod
    def example_width(cls, config):
        return 3

    @classmethod
    def couples_batch(cls, config):
        return config.coupled
