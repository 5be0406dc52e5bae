from jaxsocial.data.store.reader import clip_frames as clip_frames, clip_seconds as clip_seconds  # noqa: I001  # fmt: skip
