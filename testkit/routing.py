"""Routing in plain numpy, and prompts in which no choice of experts is close.

Where two experts nearly tie, rounding may pick either, and the logits then differ by far more than
rounding. A test avoids such tokens, and so keeps the tolerance that dense models have.
"""

import numpy as np

# Of the spread of the router's logits. bfloat16 moves a tiny model's by about a hundredth.
_MARGIN = 0.04
_MAX_ROUNDS = 2000


def choose(logits, routing, correction_bias=0.0):
    """Each expert's weight for each row, and zero if it was not chosen."""
    weights = _scores(logits, routing) * _chosen(logits, routing, correction_bias)[0]
    if routing.renormalise:
        weights /= weights.sum(1, keepdims=True)
    return weights * routing.scale


def near_ties(logits, routing, correction_bias=0.0):
    """The rows whose choice changes if the winners' logits fall a little, and the others' rise."""
    winners, margin = _chosen(logits, routing, correction_bias), _MARGIN * logits.std()
    moved = (logits + np.where(won, -margin, margin) for won in winners)
    changes = [_chosen(each, routing, correction_bias)[0] != winners[0] for each in moved]
    return np.any(changes, axis=(0, 2))


def without_near_ties(token_ids, find_near_ties, vocab_size):
    """Draw each token again until `find_near_ties(token_ids)` marks none."""
    token_ids = np.array(token_ids)
    random = np.random.default_rng(token_ids)
    for _ in range(_MAX_ROUNDS):
        if not (ties := find_near_ties(token_ids.tolist())).any():
            return token_ids.tolist()
        token_ids[ties] = random.integers(vocab_size, size=ties.sum())
    raise AssertionError("this model's routing is always close")


def _scores(logits, routing):
    if routing.scoring == "sigmoid":
        return 1 / (1 + np.exp(-logits))
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def _chosen(logits, routing, correction_bias):
    """Masks of the experts that were chosen, and of those in the groups that were."""
    merit = _scores(logits, routing) + correction_bias
    groups = np.sort(merit.reshape(len(merit), routing.groups, -1))
    allowed = _top(groups[..., -2:].sum(2), routing.top_groups).repeat(groups.shape[2], axis=1)
    return _top(np.where(allowed, merit, -np.inf), routing.top_k), allowed


def _top(merit, count):
    return np.argsort(np.argsort(-merit, kind="stable")) < count
