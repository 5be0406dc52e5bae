"""Dual-Glance for one pair of one unpadded photo, in plain NumPy loops."""

import numpy as np


def relu(x):
    return np.maximum(x, 0)


def shared_area(a, b):
    return max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)


def area(box):
    return (box[2] - box[0]) * (box[3] - box[1])


def iou(a, b):
    return shared_area(a, b) / (area(a) + area(b) - shared_area(a, b))


def box_numbers(box, size, relative):
    x1, y1, x2, y2 = box / np.tile(size, 2)
    shapes = np.log([x2 - x1, y2 - y1, (box[2] - box[0]) / (box[3] - box[1])])
    return np.array([x1, y1, x2, y2, (x2 - x1) * (y2 - y1), *(shapes if relative else ())])


def relation(a, b):
    (aw, ah), (bw, bh) = a[2:] - a[:2], b[2:] - b[:2]
    w, h = (aw + bw) / 2, (ah + bh) / 2
    steps = np.array(
        [
            (b[[0, 2]].mean() - a[[0, 2]].mean()) / w,
            4 * (b[1] - a[1]) / h,
            4 * (b[3] - a[3]) / h,
            2 * (min(a[2], b[2]) - max(a[0], b[0])) / w,
            (min(a[3], b[3]) - max(a[1], b[1])) / h,
            2 * (bw - aw) / w,
            4 * (bh - ah) / h,
        ]
    )
    steps /= 1 + abs(steps)
    return 2 * np.r_[steps, abs(steps[:3]), shared_area(a, b) / np.array([area(a), area(b)])]


def ordered(params, config, stats, scene, place, i, j):
    """S and each box's attention, for the pair (i, j)."""

    def standard(kind, x):
        return (x - stats[kind].mean) / stats[kind].std

    def dense(layer, x):
        return x @ layer["kernel"] + layer.get("bias", 0)

    boxes, has_features = scene.boxes.astype(float), scene.box_features is not None
    numbers = [standard("boxes", box_numbers(b, scene.size, config.relative)) for b in boxes]
    score, top, attention = 0, None, np.zeros(len(boxes))
    if config.first_glance:
        first, both = params["first"], np.r_[numbers[i], numbers[j]]
        both = np.r_[both, relation(boxes[i], boxes[j])] if config.relative else both
        parts = {
            "boxes": lambda: relu(dense(first["boxes"], both)),
            "people": lambda: standard("box", scene.box_features[[i, j]]).ravel(),
            "union": lambda: standard("pair", scene.pair_features[place]),
            "image": lambda: standard("frame", scene.frame_features[0]),
        }
        kernel = np.concatenate([first["layer0"][part] for part in config.parts])
        top = relu(
            np.concatenate([parts[p]() for p in config.parts]) @ kernel + first["layer0"]["bias"]
        )
        for number in range(1, config.layers):
            top = relu(dense(first[f"layer{number}"], top))
        score = dense(first["head"], top)
    if not config.second_glance:
        return score, attention

    second, total = params["second"], np.ones(3)
    for c, box in enumerate(boxes):
        if max(iou(box, boxes[i]), iou(box, boxes[j])) >= config.tau:
            continue
        v = 0
        if has_features:
            v += dense(params["regions"]["appearance"], standard("box", scene.box_features[c]))
        if config.relative or not has_features:
            v += dense(params["regions"]["boxes"], numbers[c])
        if config.relative:
            v += dense(second["relations"], np.r_[relation(boxes[i], box), relation(boxes[j], box)])
        v, attention[c] = relu(v), 1
        if config.attention:
            h = relu(v + second["w"] * top)
            attention[c] = 1 / (1 + np.exp(-h @ second["gate"] - second["gate_bias"]))
        total += np.exp((attention[c] * v) @ second["head"] + second["head_bias"])
    return score + second["alpha"] * np.log(total), attention


def pair(params, config, stats, scene, place):
    """The mean of the two orders."""
    i, j = scene.pairs[place]
    one, other = (ordered(params, config, stats, scene, place, *two) for two in ((i, j), (j, i)))
    return [(a + b) / 2 for a, b in zip(one, other, strict=True)]
