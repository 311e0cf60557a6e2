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


def adabelief(learning_rate, b1=0.9, b2=0.999, eps=1e-16, eps_root=1e-16):
    def rule(g, p, t, s):
        s["m"] = b1 * s["m"] + (1 - b1) * g
        s["s"] = b2 * s["s"] + (1 - b2) * abs(g - s["m"]) ** 2 + eps_root
        return -learning_rate * s["m"] / (1 - b1**t) / (np.sqrt(s["s"] / (1 - b2**t)) + eps)

    return stepped(rule, m=0, s=0)


def adadelta(rho=0.9, eps=1e-6):
    def rule(g, p, t, s):
        s["g"] = rho * s["g"] + (1 - rho) * abs(g) ** 2
        dx = -np.sqrt(s["x"] + eps) / np.sqrt(s["g"] + eps) * g
        s["x"] = rho * s["x"] + (1 - rho) * abs(dx) ** 2
        return dx

    return stepped(rule, g=0, x=0)


def adafactor(learning_rate):
    def rms(x):
        return np.sqrt(np.mean(abs(x) ** 2))

    def rule(g, p, t, s):
        beta, square = 1 - t**-0.8, abs(g) ** 2 + 1e-30
        if g.ndim == 2:
            s["r"] = beta * s["r"] + (1 - beta) * square.sum(1)
            s["c"] = beta * s["c"] + (1 - beta) * square.sum(0)
            s["v"] = np.outer(s["r"], s["c"]) / s["r"].sum()
        else:
            s["v"] = beta * s["v"] + (1 - beta) * square
        u = g / np.sqrt(s["v"])
        return -learning_rate * max(1e-3, rms(p)) * u / max(1, rms(u))

    return stepped(rule, r=0, c=0, v=0)


def adamax(learning_rate, b1=0.9, b2=0.999, eps=1e-8):
    def rule(g, p, t, s):
        s["m"] = b1 * s["m"] + (1 - b1) * g
        s["u"] = np.maximum(b2 * s["u"], abs(g) + eps)
        return -learning_rate / (1 - b1**t) * s["m"] / s["u"]

    return stepped(rule, m=0, u=0)


def adan(learning_rate, beta1=0.02, beta2=0.08, beta3=0.01, eps=1e-8):
    def rule(g, p, t, s):
        d, s["g"] = g - s.get("g", g), g
        s["m"] = (1 - beta1) * s["m"] + beta1 * g
        s["v"] = (1 - beta2) * s["v"] + beta2 * d
        s["n"] = (1 - beta3) * s["n"] + beta3 * abs(g + (1 - beta2) * d) ** 2
        m, v, n = (s[k] / (1 - (1 - b) ** t) for k, b in dict(m=beta1, v=beta2, n=beta3).items())
        return -learning_rate * (m + (1 - beta2) * v) / (np.sqrt(n + eps) + eps)

    return stepped(rule, m=0, v=0, n=0)


def amsgrad(learning_rate, b1=0.9, b2=0.999, eps=1e-8, debias=True):
    def rule(g, p, t, s):
        s["m"] = b1 * s["m"] + (1 - b1) * g
        s["v"] = b2 * s["v"] + (1 - b2) * abs(g) ** 2
        s["top"] = np.maximum(s["top"], s["v"] / (1 - debias * b2**t))
        return -learning_rate * s["m"] / (1 - debias * b1**t) / (np.sqrt(s["top"]) + eps)

    return stepped(rule, m=0, v=0, top=0)


def distance_over_gradients(start, reps_rel, eps=1e-8):
    def rule(g, p, t, s):

        s["r"] = max(s["r"], reps_rel * (1 + norm(start)), norm(p - start))
        s["sum"] += norm(g) ** 2
        return s["r"] / np.sqrt(s["sum"] + eps) * g

    return stepped(rule, r=0, sum=0)


def lars(learning_rate, decay, trust=0.001, momentum=0.9):
    def rule(g, p, t, s):
        g = g + decay * p
        s["v"] = momentum * s["v"] + learning_rate * trust * norm(p) / norm(g) * g
        return -s["v"]

    return stepped(rule, v=0)


def lion(learning_rate, decay=0, squash=np.ones_like):
    def rule(g, p, t, s):
        c, s["m"] = 0.9 * s["m"] + 0.1 * g, 0.99 * s["m"] + 0.01 * g
        return -learning_rate * (c / abs(c) * squash(abs(c)) + decay * p)

    return stepped(rule, m=0)


def novograd(learning_rate, decay, b1=0.9, b2=0.25, eps=1e-6):
    def rule(g, p, t, s):
        s["v"] = b2 * s.get("v", norm(g) ** 2) + (1 - b2) * norm(g) ** 2
        s["m"] = b1 * s["m"] + g / (np.sqrt(s["v"]) + eps) + rate(decay, t) * p
        return -learning_rate * s["m"]

    return stepped(rule, m=0)


def optimistic(direction, alpha, beta):
    def rule(g, p, t, s):
        now = direction(g, p)
        before, s["last"] = s.get("last", now), now
        return (alpha + beta) * now - beta * before

    return stepped(rule)


def radam(learning_rate, b1=0.9, b2=0.999, eps=1e-8):
    def rule(g, p, t, s):
        s["m"] = b1 * s["m"] + (1 - b1) * g
        s["v"] = b2 * s["v"] + (1 - b2) * abs(g) ** 2
        top = 2 / (1 - b2) - 1
        rho, step = top - 2 * t * b2**t / (1 - b2**t), -learning_rate * s["m"] / (1 - b1**t)
        if rho <= 5:
            return step
        r = np.sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho))
        return r * step / (np.sqrt(s["v"] / (1 - b2**t)) + eps)

    return stepped(rule, m=0, v=0)


def rprop(first, least, most):
    def rule(g, p, t, s):
        product = (g * np.conj(s["g"])).real
        grown, shrunk = np.minimum(s["size"] * 1.2, most), np.maximum(s["size"] * 0.5, least)
        s["size"] = np.select([product > 0, product < 0], [grown, shrunk], s["size"])
        s["g"] = g * (product >= 0)
        return -s["size"] * s["g"] / abs(g)

    return stepped(rule, g=0, size=first)


def signum(learning_rate, beta):
    def rule(g, p, t, s):
        s["m"] = beta * s["m"] + (1 - beta) * g
        return -learning_rate * s["m"] / abs(s["m"])

    return stepped(rule, m=0)


def sm3(learning_rate, b1=0.9, b2=1.0, eps=1e-8):
    def rule(g, p, t, s):
        nu, peaks = np.zeros(g.shape), {}
        for index in np.ndindex(g.shape):
            least = min(s["peaks"].get(cover, 0) for cover in enumerate(index))
            nu[index] = b2 * least + (1 - b2 or 1) * abs(g[index]) ** 2
            peaks |= {cover: max(peaks.get(cover, 0), nu[index]) for cover in enumerate(index)}
        s["peaks"], s["m"] = peaks, b1 * s["m"] + (1 - b1) * g / np.sqrt(nu + eps)
        return -learning_rate * s["m"]

    return stepped(rule, peaks={}, m=0)


def yogi(learning_rate, b1=0.9, b2=0.999, eps=1e-3):
    def rule(g, p, t, s):
        s["m"] = b1 * s["m"] + (1 - b1) * g
        s["v"] = s["v"] - (1 - b2) * np.sign(s["v"] - abs(g) ** 2) * abs(g) ** 2
        return -learning_rate * s["m"] / (1 - b1**t) / (np.sqrt(s["v"] / (1 - b2**t)) + eps)

    return stepped(rule, m=0, v=1e-6)
