"""The film tagger: three levels of labels from image and text, corrected by a graph of casts."""

from jaxsocial.models.film_tagger.config import FilmTaggerConfig
from jaxsocial.models.film_tagger.network import FilmTagger

__all__ = ["FilmTagger", "FilmTaggerConfig"]
