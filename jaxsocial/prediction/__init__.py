"""Prediction and export, which stand on a `BoundModel` and need no trainer."""
