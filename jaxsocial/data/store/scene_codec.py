from jaxsocial.data.store.codec import MAX_BOXES as MAX_BOXES, MAX_FEATURE_BYTES as MAX_FEATURE_BYTES, MAX_FRAMES as MAX_FRAMES, check_size as check_size  # noqa: E501, I001  # fmt: skip
