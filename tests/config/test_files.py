import pytest

from jaxsocial import UserError
from jaxsocial.config.files import load_config, presets, to_yaml
from jaxsocial.config.schema import static_part


def write(folder, name, text):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


@pytest.mark.parametrize("name", presets())
def test_a_preset_survives_its_own_yaml(name, tmp_path):
    config = load_config(name)
    assert load_config(write(tmp_path, "config.yaml", to_yaml(config))) == config


def test_files_build_on_files_and_presets(tmp_path, monkeypatch):
    write(tmp_path, "sub/middle.yaml", "base: msgrm/demo\nseed: 4\ntrain: {epochs: 3}")
    write(tmp_path, "sub/top.yaml", "base: middle.yaml\nseed: 5\nmodel.layers: 1")
    monkeypatch.chdir(tmp_path)
    config = load_config("sub/top.yaml", {"model.layers": "3"})
    assert (config.seed, config.model.layers) == (5, 3)
    assert config.model.width == load_config("msgrm/demo").model.width
    assert (config.train.epochs, config.train.steps) == (3, None)


def test_a_config_ignores_its_sweep_section(tmp_path):
    file = write(tmp_path, "a.yaml", "base: msgrm/demo\nsweep: {grid: {seed: [1, 2]}}")
    assert load_config(file) == load_config("msgrm/demo")


def test_values_stay_text_until_their_type_is_known(tmp_path):
    config = load_config(write(tmp_path, "a.yaml", "train.learning_rate: 3e-4\ndata.fold: 007"))
    assert (config.train.learning_rate, config.data.fold) == (0.0003, "007")


def test_anchors_and_merge_keys(tmp_path):
    text = "sweep:\n  variants:\n    a: &a {width: 8, layers: 1}\nmodel:\n  <<: *a\n  layers: 3"
    model = load_config(write(tmp_path, "a.yaml", text)).model
    assert (model.width, model.layers) == (8, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: a.yaml", "never ends"),
        ("base: msgrm/dem", "Unknown base 'msgrm/dem'. Did you mean 'msgrm/demo'"),
        ("base: [msgrm/demo]", "Unknown base"),
        ("swep: {grid: {seed: [1]}}", "Unknown key 'swep'. Did you mean 'sweep'"),
        ("train: {learning_rat: 1}", "a.yaml: Unknown key .* 'train.learning_rate'"),
        ("seed: 1\nseed: 2", "'seed' is given twice"),
        ("train.steps: 1\ntrain: {steps: 2}", "'train.steps' is given twice"),
        ("train: {steps: 1, epochs: 2}", "one of train.epochs and train.steps"),
        ("- seed", "must hold keys and values"),
        ("seed: [1", "not valid YAML"),
        ("seed: 1\nsweep: &a [*a]", "not valid YAML"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_config(write(tmp_path, "a.yaml", text))


def test_only_settings_that_change_the_program_are_static():
    def static(**overrides):
        return static_part(load_config("msgrm/demo", overrides))

    traced = {"train.learning_rate": 1, "model.tau": 1, "model.dropout": 0.5, "data.fold": "3"}
    assert static() == static(seed=3, **traced) != static(**{"model.width": 9})


def test_the_later_of_balanced_and_named_class_weights_wins(tmp_path):
    def weights(source, overrides):
        return load_config(source, overrides).train.class_weights

    named, balanced = {"train.class_weights.a": "2"}, {"train.class_weights": "balanced"}
    assert weights(write(tmp_path, "a.yaml", "train.class_weights: balanced"), named) == {"a": 2}
    assert weights("msgrm/demo", balanced | named) == {"a": 2}
    assert weights("msgrm/demo", {"train.class_weights": "null"} | named) == {"a": 2}
    assert weights("msgrm/demo", named | balanced) == "balanced"
