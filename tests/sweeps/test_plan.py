import pytest

import jaxsocial
from jaxsocial import UserError
from jaxsocial.config.fields import parse_pairs
from jaxsocial.config.files import presets, read_layers
from jaxsocial.data.store import Dataset, write_dataset
from jaxsocial.sources import synthetic
from jaxsocial.sweeps.baseline import baselines, name_of
from jaxsocial.sweeps.plan import make_plan
from jaxsocial.sweeps.spec import read_grid
from jaxsocial.training.step import StepFns

STUDY = """
base: msgrm/demo
sweep:
  grid:
    seed: [0, 1]
    data: {fold: all}
    train.learning_rate: [1e-3, 1e-2]
  variants:
    full:
    small, plain: {model: {width: 8, attention: false}}
  baseline: full
"""
OPERATOR = """
import flax.linen as nn

class Mine(nn.Module):
    def __call__(self, x, adjacency, mask):
        return {} * x
"""


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study.yaml").write_text(STUDY)
    return tmp_path / "study.yaml"


@pytest.fixture
def plan(data, tmp_path):
    def plan(config, *fixed, grid=(), baseline=None, data=data):
        asked = read_grid(config, parse_pairs(fixed), grid, baseline)
        return make_plan(asked, Dataset(data), tmp_path / "out")

    return plan


def names(plan):
    return [name_of(row.settings) for row in plan.sweep.rows]


def runs(plan):
    return [repeat.run for row in plan.sweep.rows for repeat in row.repeats]


def test_variants_cross_axes_and_repeats_make_no_rows(plan, study):
    made = plan(study)
    assert names(made) == [
        f"{variant}, train.learning_rate={rate}"
        for variant in ("full", "small, plain")
        for rate in (0.001, 0.01)
    ]
    assert (
        made.describe() == "Plan: 32 runs in 4 rows, 0 done already, 32 to train, 2 compilations."
    )
    assert {(r.seed, r.fold) for r in made.sweep.rows[3].repeats} == {
        (seed, fold) for seed in (0, 1) for fold in "0123"
    }
    last = made.compilations[1].runs[-1].config
    assert (last.model.width, last.train.learning_rate, last.seed) == (8, 0.01, 1)


def test_the_command_line_replaces_adds_and_fixes_axes(plan, study):
    made = plan(study, "data.fold=2", "train.learning_rate=1", grid=["seed=7", "model.tau=0,1"])
    assert names(made)[:2] == ["full, model.tau=0.0", "full, model.tau=1.0"]
    configs = [job.config for compilation in made.compilations for job in compilation.runs]
    assert [(c.seed, c.data.fold, c.train.learning_rate) for c in configs] == [(7, "2", 1)] * 4


@pytest.mark.parametrize(
    "grid", [["model.scales=[1], [1,2,4],"], {"model": {"scales": [[1], (1, 2, 4)]}}]
)
def test_list_values(plan, grid):
    assert names(plan("msgrm/demo", grid=grid)) == ["model.scales=[1]", "model.scales=[1,2,4]"]


def test_a_file_changes_the_grid_of_its_base(plan, study):
    child = study.with_name("child.yaml")
    child.write_text("base: study.yaml\nseed: 9\nsweep: {grid: {train.learning_rate: [5]}}")
    made = plan(child)
    assert (made.runs, made.sweep.baseline) == (8, "full")
    assert {repeat.seed for repeat in made.sweep.rows[0].repeats} == {9}


def test_all_folds_are_the_groups_of_the_dataset(plan, tmp_path):
    contents = synthetic.read(None, {"clips": 20, "frames": 4, "groups": 10})
    entries = (e._replace(group=str(int(e.group) + 11)) for e in contents.entries(range(20)))
    write_dataset(tmp_path / "second", contents.schema, entries, total=20)
    [row] = plan("msgrm/demo", "data.fold=all", data=tmp_path / "second").sweep.rows
    assert [repeat.fold for repeat in row.repeats] == [str(n) for n in range(11, 21)]


@pytest.mark.parametrize("preset", presets())
def test_every_preset_plans(plan, preset, monkeypatch):
    if not (is_msgrm := preset.startswith("msgrm/")):  # other models need other data
        monkeypatch.setattr(
            "jaxsocial.sweeps.plan.make_step_fns",
            lambda config, *_: StepFns(config, None, None, {}),
        )
    has_grid = any(layer.sweep for layer in read_layers(preset))
    made = plan(preset, grid=[] if has_grid else ["seed=0"])
    assert len(runs(made)) == len(set(runs(made))) == sum(len(c.runs) for c in made.compilations)
    if is_msgrm and len(made.sweep.rows) > 1:
        assert made.sweep.baseline
        repeats = made.sweep.rows[0].repeats
        seeds, folds = ({getattr(repeat, key) for repeat in repeats} for key in ("seed", "fold"))
        assert len(seeds) > 1 and len(repeats) == len(seeds) * len(folds)
        assert len(folds) == (1 if "collective" in preset else 4)


def test_a_presets_baseline_goes_with_its_axis_or_value(plan):
    assert plan("msgrm/operators", "model.operator=identity").sweep.baseline is None
    assert plan("msgrm/operators", grid=["model.operator=sage,identity"]).sweep.baseline is None
    assert plan("msgrm/operators", grid=["model.operator=gcn,identity"]).sweep.baseline


def test_a_run_is_known_by_config_data_and_source(plan, tmp_path, monkeypatch):
    def digest(*fixed, **more):
        return runs(plan("msgrm/demo", *fixed, grid=["seed=0"], **more))[0].rpartition("-")[2]

    assert digest() == digest("data.placement=stream") == digest("model.tau=2e-1")
    assert digest() != digest("model.tau=0.3")
    jaxsocial.prepare("synthetic", out=tmp_path / "other", clips=20, frames=4)
    assert digest() != digest(data=tmp_path / "other")
    monkeypatch.chdir(tmp_path)
    digests = []
    for factor in (1, 20, 1):
        (tmp_path / "swept_ops.py").write_text(OPERATOR.format(factor))
        digests.append(digest("model.operator=swept_ops:Mine"))
    assert digests[0] == digests[2] != digests[1]


def test_rows_of_one_config_share_their_runs(plan, tmp_path):
    (tmp_path / "a.yaml").write_text("sweep: {variants: {a: {}, b: {model.graph: true}}}")
    made = plan(tmp_path / "a.yaml")
    assert (len(made.sweep.rows), made.runs, len(made.compilations[0].runs)) == (2, 1, 1)


def test_folders_have_safe_names(plan, tmp_path):
    variants = ["../../up", "-rf $(x)", "图" * 300, "..."]
    text = "".join(f"    '{name}': {{model.tau: 0.{n}}}\n" for n, name in enumerate(variants))
    (tmp_path / "a.yaml").write_text(f"sweep:\n  variants:\n{text}", encoding="utf-8")
    stems = [run.rpartition("-")[0] for run in runs(plan(tmp_path / "a.yaml"))]
    assert stems == ["runs/up", "runs/rf-x", "runs/" + "图" * 58, "runs/run"]


@pytest.mark.parametrize(
    ("fixed", "grid", "baseline", "message"),
    [
        ([], ["train.learning_rat=1,2"], None, "Did you mean 'train.learning_rate'"),
        ([], ["model.links=same,diferent"], None, "'model.links' must be one of"),
        ([], ["data.fold=0,9"], None, "Unknown group '9'"),
        ([], ["data.fold=0,null"], None, "mixes folds with null"),
        ([], ["model=1,2"], None, "must be a section"),
        ([], ["model.scales=[1],[1,2"], None, "brackets"),
        ([], [], None, "The grid is empty"),
        ([], ["seed="], None, "'seed' is empty"),
        ([], ["seed"], None, "Expected key=value"),
        ([], ["seed=0", "seed=1"], None, "names 'seed' twice"),
        ([], ["train.learning_rate=0.01,1e-2"], None, "0.01 twice"),
        (["seed=1"], ["seed=0,1"], None, "both fixed and an axis"),
        (["train.epochs=1"], ["train.steps=1,2"], None, "both fixed and an axis"),
        ([], ["train.kernels=true,false"], None, "cannot be an axis"),
        ([], ["model.tau=0,1"], "model.tau=2", "Unknown baseline"),
        ([], ["seed=0,1"], "seed=0", "only one row"),
        ([], {"seed": range(10**9)}, None, "more than 10,000 runs"),
        ([], {"seed": range(5001), "model.tau": [0, 1]}, None, "more than 10,000 runs"),
        ([], ["model.operator=gcn,no_such_module:Mine"], None, "no_such_module"),
        (["model.windows=2"], ["model.strides=1,3"], None, "longer than its window"),
        ([], ["train.optimizers.grap=adam,sgd"], None, "Did you mean 'graph'"),
        ([], ["model.name=msgrm,other"], None, "Unknown model 'other'"),
    ],
)
def test_mistakes_are_refused_before_any_writing(data, tmp_path, fixed, grid, baseline, message):
    out = tmp_path / "out"
    with pytest.raises(UserError, match=message):
        jaxsocial.sweep("msgrm/demo", *fixed, data=data, out=out, grid=grid, baseline=baseline)
    assert not out.exists()


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("{grids: {seed: [1]}}", "Did you mean 'grid'"),
        ("{grid: {}}", "The grid is empty"),
        ("{grid: [seed]}", "sweep.grid must hold names"),
        ("{grid: {seed: []}}", "'seed' is empty"),
        ("{variants: {a: {seed: 1}}}", "Put seed in the grid"),
        ("{variants: {a: {model.tau: 1}}, grid: {model.tau: [0, 1]}}", "'a' sets model.tau"),
        ("{variants: {a: {model.wdth: 1}}}", "Variant 'a': Unknown key"),
        ("{variants: {a: {}, b: {}}, baseline: c}", "Unknown baseline 'c'"),
    ],
)
def test_mistakes_in_a_file(plan, tmp_path, section, message):
    (tmp_path / "a.yaml").write_text(f"sweep: {section}")
    with pytest.raises(UserError, match=message):
        plan(tmp_path / "a.yaml")


def test_another_folder_is_left_alone(plan, study, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "thesis.tex").touch()
    with pytest.raises(UserError, match="not a jaxsocial sweep"):
        plan(study)


@pytest.mark.parametrize(
    ("baseline", "indices"),
    [
        ("full", [0, 1, 0, 1]),
        ("small, plain", [2, 3, 2, 3]),
        ("variant=full", [0, 1, 0, 1]),
        ("train.learning_rate=1e-2", [1, 1, 3, 3]),
        ("full, train.learning_rate = 0.01", [1, 1, 1, 1]),
        ("small, plain, train.learning_rate=0.001", [2, 2, 2, 2]),
    ],
)
def test_a_baseline_keeps_the_settings_that_it_does_not_name(plan, study, baseline, indices):
    assert baselines([row.settings for row in plan(study).sweep.rows], baseline) == indices
