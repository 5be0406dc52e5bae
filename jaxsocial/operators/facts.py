"""The former home of names that are now in `common.py`."""

from jaxsocial.operators.common import node_facts

__all__ = ["node_facts"]
