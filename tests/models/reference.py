"""MSGRM for one clip, as float64 loops written from the paper and docs/msgrm.md."""

import math

import numpy as np

from tests.graph import reference as graph


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def relu(x):
    return np.maximum(x, 0)


def dense(layer, x, stats=(0, 1)):
    return (x - stats[0]) / stats[1] @ layer["kernel"] + layer["bias"]


def pooled(rows, width, how="mean"):
    return getattr(np, how)(rows, axis=0) if len(rows) else np.zeros(width)


def from_track_mean(x, track, mask):
    out = np.zeros(x.shape)
    for t, i in zip(*np.nonzero(mask & (track >= 0)), strict=True):
        out[t, i] = x[t, i] - x[mask & (track == track[t, i])].mean(0)
    return out


def geometry(boxes, track, mask, is_person):
    out = np.zeros((*mask.shape, 21))
    if not mask.any():
        return out
    left, top, right, bottom = boxes[is_person if is_person.any() else mask].mean(0)
    boxes = (boxes - [(left + right) / 2, (top + bottom) / 2] * 2) / (bottom - top)
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    for t, i in zip(*np.nonzero(mask), strict=True):
        offset = centres[t, i] - pooled(centres[t, is_person[t]], 2)
        row = [is_person[t, i], *centres[t, i], *np.log(boxes[t, i, 2:] - boxes[t, i, :2])]
        row, moves = [*row, *offset, *abs(offset)], []
        for u in (t - 1, t + 1):
            tracked = 0 <= u < len(mask) and track[t, i] >= 0
            same = boxes[u, mask[u] & (track[u] == track[t, i])] - boxes[t, i] if tracked else []
            moves.append(pooled(same, 4))
        moves.append(from_track_mean(boxes, track, mask)[t, i])
        for x1, y1, x2, y2 in moves:
            row += [-x2, y1, -x1, y2] if offset[0] > 0.01 else [x1, y1, x2, y2]
        out[t, i] = row
    return out


def lstm(params, frames, frame_mask, stats):
    width = len(params["recurrent"])
    outputs, output, memory = np.zeros((len(frames), width)), np.zeros(width), 0
    for t in np.flatnonzero(frame_mask):
        gates = dense(params["input"], frames[t], stats) + output @ params["recurrent"]
        enter, keep, candidate, leave = np.split(gates, 4)
        memory = sigmoid(keep) * memory + sigmoid(enter) * np.tanh(candidate)
        outputs[t] = output = sigmoid(leave) * np.tanh(memory)
    return outputs


def adjacency(config, clip, people):
    mask, track, looks = clip["mask"], clip["track"], clip["looks"]
    if not config.graph:
        return np.diag(mask.ravel().astype(float))

    def distance(a, b):
        if looks is None or config.inputs == "geometry":
            return 1 - (track[a] == track[b] >= 0)
        return graph.cosine_distance(looks[a], looks[b])

    linked = graph.link_rule(config.links, config.tau, distance, track)
    return graph.person_object_graph(mask, people, config.reach, linked)


def scales(config, frames):
    windows = config.windows or [math.ceil(frames / scale) for scale in config.scales]
    strides = config.strides or [math.ceil(window / config.overlap) for window in windows]
    return list(zip(windows, strides, strict=True))


def logits(config, spec, params, stats, clip):
    mask, looks, width = clip["mask"], clip["looks"], config.width
    is_person = mask & (np.arange(spec.slots) < spec.people)
    x, parts, sequence = np.zeros((*mask.shape, width)), [], None
    uses_looks = looks is not None and config.inputs in ("appearance", "both")
    frames = clip["frames"]
    if config.changes:
        looks = abs(from_track_mean(looks, clip["track"], mask))
        frames = abs(frames - pooled(frames[clip["frame_mask"]], 1))
    if uses_looks:
        x += dense(params["appearance"], looks, stats["appearance"])
    if config.inputs == "both" or (config.inputs != "none" and not uses_looks):
        places = geometry(clip["boxes"], clip["track"], mask, is_person)
        x += dense(params["geometry"], places, stats["geometry"])
    x = relu(x)

    if config.lstm and frames is not None:
        sequence = lstm(params["lstm"], frames, clip["frame_mask"], stats["frames"])
    elif config.lstm:
        means = [pooled(x[t, mask[t]], width) for t in range(len(mask))]
        sequence = lstm(params["lstm"], means, clip["frame_mask"], (0, 1))

    objects = []
    if config.inputs != "none":
        windows = scales(config, spec.frames)
        weights = [
            [params["graph"][f"layer{i}_scale{k}"]["kernel"] for k in range(len(windows))]
            for i in range(config.layers)
        ]
        y = graph.multi_scale_gcn(x, adjacency(config, clip, spec.people), mask, weights, windows)
        parts.append(pooled(y[is_person], width, config.pooling))
        for t, j in zip(*np.nonzero(mask & ~is_person), strict=True):
            gate = attention(config, params, x[t, j], sequence, t) if config.attention else 1
            objects.append(gate * (y[t, j] @ params["object_head"]))
    if sequence is not None and (config.lstm_in_head or config.inputs == "none"):
        parts.append(pooled(sequence[clip["frame_mask"]], width))
    return dense(params["head"], np.concatenate(parts)) + pooled(objects, 1)


def attention(config, params, x, sequence, frame):
    """Equations 5 and 6."""
    if sequence is not None:
        whole = config.query == "sequence"
        query = dense(params["query"], sequence.ravel()) if whole else sequence[frame]
        x = x + params["attention"]["query_weight"] * query
    return sigmoid(dense(params["attention"], relu(x)))


def clips_of(batch):
    rows, frames = batch.box_features, batch.frame_features
    for i in range(len(batch.mask)):
        yield {
            **{key: getattr(batch, key)[i] for key in ("mask", "frame_mask", "track")},
            "boxes": batch.boxes[i].astype(float),
            "looks": None if rows is None else rows.table[rows.at[i]].astype(float),
            "frames": None if frames is None else frames[i].astype(float),
        }


def scores_and_loss(config, spec, params, stats, batch):
    """Equation 9 for the group `many`, and softmax for the group `one`."""
    out = np.stack([logits(config, spec, params, stats, clip) for clip in clips_of(batch)])
    one, many = np.exp(out[:, :3]) / np.exp(out[:, :3]).sum(1, keepdims=True), sigmoid(out[:, 3:])
    truth, known = batch.labels["many"], batch.labelled["many"]
    loss = -np.log(one[batch.labels["one"]]).mean()
    loss -= (truth * np.log(many) + (1 - truth) * np.log(1 - many)).sum(1)[known].mean()
    return {"one": one, "many": many}, loss
