"""Each rule from its paper, in float64 NumPy, for one array.

A reference is a closure: call it with `(gradient, parameter)` once a step, and it gives the update.
"""

import itertools

import numpy as np
from numpy.linalg import norm


def stepped(rule, **memory):
    steps = itertools.count(1)
    return lambda g, p: rule(g, p, next(steps), memory)


def rate(learning_rate, t):
    return learning_rate(t - 1) if callable(learning_rate) else learning_rate


def sgd(learning_rate, momentum=0.0, nesterov=False):
    def rule(g, p, t, s):
        s["v"] = momentum * s["v"] + g
        return -rate(learning_rate, t) * (momentum * s["v"] + g if nesterov else s["v"])

    return stepped(rule, v=0)


def adagrad(learning_rate, initial=0.1, eps=1e-7):
    def rule(g, p, t, s):
        s["sum"] = s["sum"] + abs(g) ** 2
        return -learning_rate * g / np.sqrt(s["sum"] + eps)

    return stepped(rule, sum=initial)


def rmsprop(
    learning_rate, decay=0.9, eps=1e-8, start=0, inside=True, centered=False, debias=False, beta=0
):
    def rule(g, p, t, s):
        s["n"] = decay * s["n"] + (1 - decay) * abs(g) ** 2
        s["m"] = decay * s["m"] + (1 - decay) * g
        total_weight = 1 - decay**t if debias else 1
        spread = s["n"] / total_weight - centered * abs(s["m"] / total_weight) ** 2
        divisor = np.sqrt(spread + eps) if inside else np.sqrt(spread) + eps
        s["step"] = beta * s["step"] - rate(learning_rate, t) * g / divisor
        return s["step"]

    return stepped(rule, n=start, m=0, step=0)


def adam(learning_rate, b1=0.9, b2=0.999, eps=1e-8, eps_root=0, nesterov=False, decay=0):
    def rule(g, p, t, s):
        s["m"] = b1 * s["m"] + (1 - b1) * g
        s["v"] = b2 * s["v"] + (1 - b2) * abs(g) ** 2
        m_hat = s["m"] / (1 - b1**t)
        if nesterov:
            m_hat = b1 * s["m"] / (1 - b1 ** (t + 1)) + (1 - b1) * g / (1 - b1**t)
        direction = m_hat / (np.sqrt(s["v"] / (1 - b2**t) + eps_root) + eps)
        return -rate(learning_rate, t) * (direction + decay * (p.ndim == 2) * p)

    return stepped(rule, m=0, v=0)


def lamb(learning_rate, decay):
    direction = adam(-1, eps=1e-6)

    def update(g, p):
        r = direction(g, p) + decay * p
        return -learning_rate * norm(p) / norm(r) * r

    return update


def fromage(learning_rate):
    def rule(g, p, t, s):
        eta = rate(learning_rate, t)
        return (p - eta * max(norm(p), 1e-6) / max(norm(g), 1e-6) * g) / np.sqrt(1 + eta**2) - p

    return stepped(rule)


def apply_every(k):
    def rule(g, p, t, s):
        s["seen"].append(g)
        return sum(s["seen"][-k:]) if t % k == 0 else 0 * g

    return stepped(rule, seen=[])
