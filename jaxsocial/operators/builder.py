"""The former home of names that are now in `adapter.py`."""

from jaxsocial.operators.adapter import Builder, choose_builder

__all__ = ["Builder", "choose_builder"]
