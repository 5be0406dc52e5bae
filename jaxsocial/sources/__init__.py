"""The formats that `prepare` reads."""

from importlib import import_module
from types import ModuleType

# From the name that users type and datasets store, to a module with `read(source, options)`.
FORMATS = {
    "videos": "videos",
    "boxes": "boxes",
    "features": "features",
    "ut_interaction": "public.ut_interaction",
    "volleyball": "public.volleyball",
    "collective": "public.collective",
    "pisc": "public.pisc",
    "pair_lists": "public.pair_lists",
    "films": "films",
    "multiview": "multiview",
    "video_views": "video_views",
    "synthetic": "synthetic",
}


def import_format(name: str) -> ModuleType:
    """Imports the module that reads one of `FORMATS`."""
    return import_module(f"{__name__}.{FORMATS[name]}")
