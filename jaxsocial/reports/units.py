"""How each metric is named and printed."""

TITLES = {
    "accuracy": "Accuracy",
    "average_precision": "Average precision",
    "map": "mAP",
    "f1_micro": "F1 micro",
    "f1_macro": "F1 macro",
    "balanced_accuracy": "Balanced accuracy",
    "subset_accuracy": "Subset accuracy",
    "loss": "Loss",
}


def title_of(metric: str) -> str:
    """Returns a metric's name for a heading, without its label group."""
    name = metric.rpartition("/")[2]
    return TITLES.get(name) or name[:1].upper() + name[1:].replace("_", " ")


def is_fraction(metric: str) -> bool:
    """Returns whether a metric lies in 0..1, and so is printed in %."""
    name = metric.rpartition("/")[2]
    return name not in ("loss", "coverage") and not name.startswith("distance")


def scale_of(metric: str) -> int:
    """Returns the factor by which a metric is multiplied for printing."""
    return 100 if is_fraction(metric) else 1


def figure(metric: str, value: float, sign: str = "") -> str:
    """Formats a fraction in %, and any other value as it is. `sign` is "+" to show a plus."""
    return f"{100 * value:{sign}z.1f}" if is_fraction(metric) else f"{value:{sign}z.3f}"


def axis_title(metric: str) -> str:
    """Returns a metric's name and unit, for a plot's axis."""
    return f"{title_of(metric)}, %" if is_fraction(metric) else title_of(metric).lower()
