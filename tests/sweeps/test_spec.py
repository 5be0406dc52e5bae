import pytest

from jaxsocial.errors import UserError
from jaxsocial.sweeps.spec import read_grid


@pytest.mark.parametrize("values", ["0,001", "[0,001, 0,5]"])
def test_a_decimal_comma_does_not_become_two_values(tmp_path, values):
    (tmp_path / "a.yaml").write_text(f"sweep:\n  grid:\n    train.learning_rate: {values}\n")
    with pytest.raises(UserError, match=r"has 0,001. Write 0.001"):
        read_grid(tmp_path / "a.yaml", {}, [], None)


def test_folds_keep_their_zeros():
    assert read_grid("msgrm/demo", {}, ["data.fold=0,007"], None).axes["data.fold"] == ["0", "007"]
