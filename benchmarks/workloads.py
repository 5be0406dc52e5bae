"""What is timed: the workloads, and the forms of PyTorch that meet the product on them."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Workload:
    """The preset `msgrm/benchmark` on synthetic scenes. The defaults are Paper."""

    batch: int = 32
    frames: int = 128
    people: int = 3
    objects: int = 5
    fill: float = 0.8
    box_features: int = 4096
    frame_features: int = 2048
    width: int = 512
    overlap: int = 1
    members: int = 1
    clips: int = 64  # several times the L2 cache of an H100

    def data(self) -> dict[str, Any]:
        """Keys of `prepare synthetic`."""
        keys = ("clips", "frames", "people", "objects", "fill", "box_features", "frame_features")
        return {key: getattr(self, key) for key in keys} | {"labels": 16, "multi_label": True}

    def settings(self) -> dict[str, Any]:
        model = {"model.width": self.width, "model.overlap": self.overlap}
        return model | {"train.batch_size": self.batch}

    def flops(self, fill: float) -> float:
        """Of a run's products with weights, forward and backward, if `fill` of the slots count."""
        frames, width = self.batch * self.frames, self.width
        boxes = frames * (self.people + self.objects) * fill
        inputs = boxes * self.box_features * width + frames * self.frame_features * 4 * width
        hidden = (boxes * 2 * 3 + frames * 4) * width**2  # 2 layers of 3 scales, and 4 gates
        return 2 * (2 * inputs + 3 * hidden)  # features get no gradient

    def scaled(self, on_gpu: bool, tiny: bool) -> "Workload":
        """A CPU takes a batch of 4, or of 3 for an odd one."""
        smaller = replace(self, batch=3 if self.batch % 2 else 4, clips=self.clips // 4)
        if not tiny:
            return self if on_gpu else smaller
        sizes = {"box_features": 24, "frame_features": 12, "width": self.width // 32, "clips": 12}
        frames, members = 8 + self.frames % 2, min(self.members, 2)
        return replace(smaller, frames=frames, members=members, **sizes)


MAIN = {
    "paper": Workload(),
    "overlap": Workload(overlap=4),
    "crowd": Workload(batch=8, objects=29, clips=24),
    "grid": Workload(
        frames=16, width=128, box_features=512, frame_features=512, members=32, clips=2048
    ),
}
UNTUNED = {
    "frames101": Workload(frames=101),
    "people1": Workload(people=1),
    "fill30": Workload(fill=0.3),
    "width256": Workload(width=256),
    "batch7": Workload(batch=7),
}
# Operators were tuned on Paper alone.
OPERATOR_SHAPES = {
    "paper": MAIN["paper"],
    "team": Workload(
        frames=48, people=10, objects=2, box_features=1024, frame_features=512, width=256
    ),
    "street": Workload(
        frames=150, people=2, objects=14, fill=0.6, box_features=512, frame_features=512, width=192
    ),
}
# On a CPU, `sweep` trains a grid two runs at a time.
WORKLOADS = MAIN | UNTUNED | {"pairs": replace(MAIN["grid"], members=2)}


@dataclass(frozen=True)
class Form:
    compile: str = ""  # the mode of torch.compile
    captured: bool = False  # on a GPU, the whole step is one CUDA graph
    side_stream: bool = False  # for the LSTM
    lstm: str = "float16"  # its type on a GPU
    edges: bool = False
    vmap: bool = False
    precision: str = ""  # where it is not the product's, which makes the form no peer


FORMS = {
    "eager": Form(),
    "pyg": Form(edges=True),
    "pyg-compiled": Form("default", edges=True),
    "compiled": Form("default", captured=True),
    "streams": Form("default", captured=True, side_stream=True),
    "compiled-bf16-lstm": Form("default", captured=True, lstm="bfloat16"),
    "streams-bf16-lstm": Form("default", captured=True, side_stream=True, lstm="bfloat16"),
    "autotuned": Form("max-autotune-no-cudagraphs", captured=True, side_stream=True),
    "vmap": Form("default", captured=True, vmap=True),
    "vmap-uncompiled": Form(captured=True, vmap=True),
    "eager-bf16": Form(precision="bfloat16"),
}
PRODUCT_FORMS = {"jaxsocial": {}, "jaxsocial-plain": {"train.kernels": False}}


def default_forms(workload: str, on_gpu: bool) -> list[str]:
    forms = ["compiled", "streams"] if on_gpu else ["eager", "compiled", "eager-bf16"]
    if on_gpu and workload in MAIN:
        forms += ["eager", "pyg"]
    if on_gpu and workload == "paper":
        forms += ["streams-bf16-lstm"]
    if WORKLOADS[workload].members > 1:
        forms += ["vmap", "vmap-uncompiled"]
    return forms
