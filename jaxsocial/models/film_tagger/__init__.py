"""The film tagger: three levels of labels from image and text, corrected by a graph of casts.

Hongxun Jiang, Lin Zhang and Caihong Sun (蒋洪迅, 张琳, 孙彩虹), Renmin University of China.
"融合知识图谱的影视视频标签分类算法研究" (Knowledge Graph-Based Video Classification Algorithm for
Film and Television Drama).

`tagger.py` and `losses.py` are the paper's first stage, `corrector.py` is its second, and
`network.py` joins them. `additions.py` holds what the default preset adds to the paper.
`catalogue.py` and `ranking.py` keep the graph and the titles' scores sparse.
"""

from jaxsocial.models.film_tagger.config import FilmTaggerConfig
from jaxsocial.models.film_tagger.network import FilmTagger

__all__ = ["FilmTagger", "FilmTaggerConfig"]
