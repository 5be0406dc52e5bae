"""The formats that `prepare` reads."""

# Each is a module here with `read(source, options) -> Contents`, imported only when it is used.
FORMATS = (
    "videos",
    "boxes",
    "features",
    "ut_interaction",
    "volleyball",
    "collective",
    "pisc",
    "pair_lists",
    "films",
    "multiview",
    "video_views",
    "synthetic",
)
