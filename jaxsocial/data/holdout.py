from jaxsocial.data.folds import Holdout as Holdout, choose_splits as choose_splits  # noqa: I001  # fmt: skip
