"""MSIR's formulas as float64 loops over people and pairs of sub-groups."""

import numpy as np
from scipy.special import logsumexp, softmax


def relu(x):
    return np.maximum(x, 0)


def h(x):
    return (np.tanh(x) + 1) / 2


def cosine(a, b):
    return a @ b / np.sqrt((a @ a + 1e-12) * (b @ b + 1e-12))


def dense(weights, x):
    return x @ weights["kernel"] + weights.get("bias", 0)


def divide(likeness, size, dilation=1):
    people = range(len(likeness))
    ranked = [sorted(people, key=lambda j, a=a: (j != a, -likeness[a][j])) for a in people]
    return [own[: size * dilation : dilation] for own in ranked]


def heard_by_centres(x, relations, groups, normalize=True, pool_first=False):
    """The first GCN between all sub-groups, and the star's part of the second."""
    heard = np.zeros_like(x)
    for a, ours in enumerate(groups):
        parts = []
        for theirs in groups[:a] + groups[a + 1 :]:
            block = relations[np.ix_(ours, theirs)]
            if normalize and pool_first:
                block = block / np.sqrt(np.outer(block.sum(1) + 1e-5, block.sum(0) + 1e-5))
            elif normalize:
                block = block / np.sqrt(np.outer(block.sum(1), block.sum(0)) + 1e-5)
            parts.append(block @ x[theirs] if pool_first else relu(block @ x[theirs]))
        star = np.eye(len(ours))
        star[0] = star[:, 0] = 1
        star /= np.sqrt(np.outer(star.sum(1), star.sum(1)))
        heard[a] = star[0] @ relu(np.mean(parts, axis=0)) if parts else 0
    return heard


def sub_groups(config, weights, x, centres, positions):
    f = x + dense(weights["position_out"], relu(dense(weights["position"], positions)))
    similarity = np.array([[cosine(a, b) for b in f] for a in f])
    near = np.array([[np.exp(-np.sum((a - b) ** 2) / 2) for b in positions] for a in positions])
    alpha = h(weights["theta"]) if "theta" in weights else config.relations == "similarity"
    relations = alpha * h(similarity) + (1 - alpha) * near
    relations[relations < config.threshold] = 0
    if config.relations == "ones":
        relations[:] = 1
    if config.division == "distance":
        similarity = [[-np.linalg.norm(a - b) for b in centres] for a in centres]
    states, projected = [], dense(weights["between"], x)
    for size in config.scales:
        groups = divide(similarity, size, config.dilation)
        heard = heard_by_centres(projected, relations, groups, config.normalize, config.pool_first)
        states.append(relu(dense(weights["star"], heard)))
    return np.mean(states, axis=0)


def frame_states(config, params, stats, features, centres):
    mean, std = stats["appearance"]
    x = relu(dense(params["appearance"], (features - mean) / std))
    states = x * config.residual
    for i, centre in enumerate(centres):
        near = np.linalg.norm(centres - centre, axis=1) <= config.reach
        shares = softmax([cosine(x[i], other) for other in x[near]])
        states[i] += relu(dense(params["individuals"]["gcn"], shares @ x[near]))
    if config.scales:
        positions = (centres - stats["centre"].mean) / stats["centre"].std
        states += sub_groups(config, params["sub_groups"], x, centres, positions)
    return states


def scores_and_loss(config, people, params, stats, batch):
    """Of the groups `activity` and `action`. Slots without a person score zero."""
    activity, action = [], np.zeros(batch.labels["action"].shape)
    clip_losses, person_losses = [], []
    for c, mask in enumerate(batch.mask[..., :people]):
        frames, tracks = [], {}
        for t in np.flatnonzero(mask.any(1)):
            slots = np.flatnonzero(mask[t])
            boxes = batch.boxes[c, t, slots].astype(float) / batch.size[c, 0]
            features = batch.box_features.table[batch.box_features.at[c, t, slots]]
            states = frame_states(
                config, params, stats, features, (boxes[:, :2] + boxes[:, 2:]) / 2
            )
            if config.pooling == "soft":
                frames.append(logsumexp(dense(params["head_0"], states), axis=0))
            else:
                frames.append(dense(params["head_0"], getattr(np, config.pooling)(states, axis=0)))
            for slot, state in zip(slots, states, strict=True):
                key = track if (track := batch.track[c, t, slot]) >= 0 else f"{t} {slot}"
                tracks.setdefault(key, {})[c, t, slot] = dense(params["head_1"], state)
        activity.append(softmax(np.mean(frames or [np.zeros(3)], axis=0)))
        if batch.labelled["activity"][c]:
            clip_losses.append(-np.log(activity[-1] @ batch.labels["activity"][c]))
        for boxes in tracks.values():
            for at in boxes:
                action[at] = softmax(np.mean(list(boxes.values()), axis=0))
            if known := [at for at in boxes if batch.labelled["action"][at]]:
                chances = [action[at] @ batch.labels["action"][at] for at in known]
                person_losses.append(-np.log(chances).mean())
    loss = np.mean(clip_losses) + config.action_weight * np.mean(person_losses)
    return {"activity": np.array(activity), "action": action}, loss
