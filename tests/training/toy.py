"""A small model on views that uses every part of the contract, and its data."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxsocial.data.records import LabelGroup, Schema, View, Views
from jaxsocial.data.store import Dataset, Entry, write_dataset
from jaxsocial.layers.losses import cross_entropy
from jaxsocial.models.contract import EXAMPLES, Model, Stage, Term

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


@dataclass(frozen=True)
class ToyConfig:
    name: str = "toy"
    coupled: bool = False


class Toy(nn.Module):
    config: ToyConfig

    @nn.compact
    def __call__(self, batch, moments, context):
        x = batch.vectors["画面"].sum(1) + (context.state if context.training else 0)
        if self.config.coupled and context.training:
            x -= context.whole(x).sum(0, where=context.whole(batch.example >= 0)[:, None]) / 7
        logits = nn.Dense(3, name="first")(x) + nn.Dense(3, name="second")(x)
        logits += context.fitted["prior"]
        return {"logits": logits, "scores": {"kind": jax.nn.softmax(logits)}}

    @nn.nowrap
    def loss(self, outputs, batch):
        values = cross_entropy(outputs["logits"], batch.labels["kind"], multi=False)
        return {"kind": Term(values, batch.labelled["kind"].astype(jnp.float32))}

    @nn.nowrap
    def standardized(self, batch):
        return {}

    @nn.nowrap
    def invariants(self, batch):
        return None


MODEL = Model(
    ToyConfig,
    lambda config, *_: Toy(config),
    groups=("first", "second", EXAMPLES),
    reads_views=True,
    stages=lambda config: (
        Stage(1, frozen=("second",), turns=((EXAMPLES,),)),
        Stage(2, frozen=("first", EXAMPLES)),
    ),
    fit=lambda config, layout, labels, _: {"prior": np.log1p(labels["kind"].sum(0), dtype="f4")},
    sampler=lambda config, labels: labels["kind"] @ (1 / labels["kind"].sum(0)),
    example_width=lambda config: 3,
    couples_batch=lambda config: config.coupled,
)
