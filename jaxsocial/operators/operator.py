"""The former home of names that are now in `adapter.py`."""

from jaxsocial.operators.adapter import Operator, choose_operator

__all__ = ["Operator", "choose_operator"]
