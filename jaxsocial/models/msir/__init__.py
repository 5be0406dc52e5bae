"""MSIR: group activity from interactions between sub-groups of several sizes.

Liping Zhu, Silin Wu, Xiaohe Chen, Chengyang Li and Kaijie Zhu. "Group Activity Recognition under
Multi-scale Sub-group Interaction Relationships". Journal of Electronics & Information Technology
46(5), 2228-2236, 2024. doi:10.11999/JEIT231304

`network.py` is the paper's method. `boxes_only.py` and `cues.py` hold what we added to learn from
boxes without pixels.
"""

from jaxsocial.models.msir.config import MSIRConfig
from jaxsocial.models.msir.network import MSIR

__all__ = ["MSIR", "MSIRConfig"]
