"""Subspace encoding with a label graph: many labels from several views.

Peiguang Jing, Yaxin Li and Yuting Su (井佩光, 李亚鑫, 苏育挺), Tianjin University.
"一种多模态特征编码的短视频多标签分类方法" (multi-label classification of short videos by multimodal
feature encoding).

`network.py` and `label_graph.py` are the paper's method, and `targets.py` scales the views that it
rebuilds. `tabular.py` holds what we added for small tables.
"""

from jaxsocial.models.subspace.config import SubspaceConfig
from jaxsocial.models.subspace.network import Subspace

__all__ = ["Subspace", "SubspaceConfig"]
