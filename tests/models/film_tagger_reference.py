"""The film tagger's formulas in NumPy, a sample at a time, with a score for every title."""

import numpy as np
from scipy.special import expit, log_softmax, softmax


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def dense(params, x):
    return x @ params["kernel"] + params.get("bias", 0)


def norm(params, x):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * params["scale"] + params["bias"]


def encoder(params, x, layers, sees):
    """`sees` is `[heads, tokens, tokens]`."""
    for i in range(layers):
        projected = dense(params[f"qkv{i}"], norm(params[f"attention_norm{i}"], x))
        parts = (np.split(part, len(sees), -1) for part in np.split(projected, 3, -1))
        heads = [
            softmax(np.where(own, q @ k.T / np.sqrt(q.shape[1]), -np.inf), -1) @ v
            for q, k, v, own in zip(*parts, sees, strict=True)
        ]
        x = x + dense(params[f"out{i}"], np.hstack(heads))
        hidden = dense(params[f"up{i}"], norm(params[f"mlp_norm{i}"], x))
        x = x + dense(params[f"down{i}"], np.maximum(hidden, 0))
    return norm(params["norm"], x)


def tag(config, params, stats, record):
    """For the type, genre and title: the logits, and the similarity task's features."""
    tokens = []
    for number, name in enumerate(("image", "text")):
        if name in record.vectors:
            x = unit(unit(record.vectors[name]).mean(0))
            x = x * np.sqrt(len(x))
            if config.standardize:
                x = (x - stats[name].mean) / stats[name].std
            x = dense(params[f"view{number}"], x) if len(x) != config.width else x
            tokens.append(x + params["kinds"][number])
    fused, sees = np.zeros(config.width), np.ones((config.heads, len(tokens), len(tokens)), bool)
    if tokens:
        fused = encoder(params["fusion"], np.array(tokens), config.layers, sees).mean(0)
    x, features = fused, [fused] * 3
    if config.hidden:
        x = dense(params["shared"], x)
        x = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        features = [dense(params[f"features{n}"], x) for n in range(3)]
    logits = [dense(params[f"head{n}"], own) for n, own in enumerate(features)]
    return logits, [dense(params[f"similar{n}"], x) for n in range(3)]


def calibrated(params, logits, counts):
    sharpness, uniform = 20 * params["calibration"]
    uniform, trained = expit(uniform - 6), counts > 0
    sharp = softmax(np.where(trained, logits * np.exp(sharpness), -np.inf))
    return (1 - uniform) * sharp + uniform * trained / trained.sum()


def prior(config, params, logits, counts, titles, has_view):
    """The titles that samples show are the first."""
    unshown = max(config.unshown, np.sum(counts == 1) / counts.sum()) * config.evidence
    unshown = unshown if has_view else 1
    shown = np.pad(calibrated(params, logits, counts), (0, titles - len(counts)))
    return np.maximum((1 - unshown) * shown + unshown / titles, 1e-30)


def corrected(config, params, casts, before, seen):
    if not len(seen):
        return before
    actors = 1 + max(map(max, casts))
    films = {actor: sum(actor in cast for cast in casts) for actor in seen}
    hits = np.array([len(set(cast) & set(seen)) for cast in casts])
    sizes = np.array([len(cast) for cast in casts])
    worth = np.log((1 - config.doubt) / config.doubt * actors)
    logits = np.log(before) + config.evidence * (hits > 0) * (hits * worth - np.log(sizes))

    titles = np.argsort(-logits, kind="stable")[: config.candidates]
    seen = sorted(seen, key=lambda actor: (films[actor], actor))[: config.actors]
    if config.tokens == "learned":
        tokens = [params["table"][title] + params["kinds"][0] for title in titles]
        tokens += [params["table"][len(casts) + actor] + params["kinds"][1] for actor in seen]
    else:
        tokens = [dense(params["of_titles"], _described(casts[title], seen)) for title in titles]
        tokens += [dense(params["of_actors"], np.log([1 + films[a], len(seen)])) for a in seen]
    local = np.eye(len(tokens), dtype=bool)
    for i, title in enumerate(titles):
        for j, actor in enumerate(seen, len(titles)):
            local[i, j] = local[j, i] = actor in casts[title]
    sees = [local, np.ones_like(local)] * np.ones((config.corrector_heads // 2, 1, 1, 1), bool)
    sees = sees.swapaxes(0, 1).reshape(-1, *local.shape)  # the first half is local
    states = encoder(params["encoder"], np.array(tokens), config.corrector_layers, sees)
    gain = states[: len(titles)] @ params["head"]
    if config.evidence:
        bound = 0.49 * (worth - np.log(sizes.max()))
        gain = bound * np.tanh(gain / bound) * (hits[titles] > 0)
    logits[titles] += gain
    return softmax(logits)


def _described(cast, seen):
    billing = [cast.index(actor) for actor in seen if actor in cast]
    hits, billed = len(billing), np.log1p(billing).sum() / max(len(billing), 1)
    return np.array([np.log(len(cast)), np.log1p(hits), hits / len(seen), hits / len(cast), billed])


def triplet(features, labels, margin):
    """The mean over the anchors that have a triplet."""
    losses, x = [], unit(np.array(features))
    for i, own in enumerate(labels):
        distances = [
            (np.sum((x[i] - x[j]) ** 2), bool(own & other))
            for j, other in enumerate(labels)
            if j != i
        ]
        positive, negative = (
            [d for d, alike in distances if alike == want] for want in (True, False)
        )
        if positive and negative:
            losses.append(max(max(positive) - min(negative) + margin, 0))
    return np.mean(losses)


def sphereface(x, centres, label, margin, blend):
    logits = unit(centres) @ unit(x)
    angle = np.arccos(logits[label])
    k = int(angle // (np.pi / margin))
    logits[label] = (blend * logits[label] + (-1) ** k * np.cos(margin * angle) - 2 * k) / (
        blend + 1
    )
    return -log_softmax(np.linalg.norm(x) * logits)[label]


def arcface(x, centres, label, margin, scale):
    logits = unit(centres) @ unit(x)
    angle = np.arccos(logits[label]) + margin
    logits[label] = np.cos(angle) if angle < np.pi else logits[label] - margin * np.sin(margin)
    return -log_softmax(scale * logits)[label]
