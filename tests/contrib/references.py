"""Each paper's algorithm in NumPy float64, on one flat vector.

A reference takes the start and `oracle(x)`, which returns a loss and a gradient, and yields each
iterate in turn.
"""

import itertools

import numpy as np
from numpy.linalg import norm


def steps():
    return itertools.count(1)


def acprop(x, oracle, lr, b1=0.9, b2=0.999, eps_root=1e-16):
    m = s = 0
    for t in steps():
        g = oracle(x)[1]
        x = x - lr * g / (1 if t == 1 else np.sqrt(s / (1 - b2 ** (t - 1))))
        m = b1 * m + (1 - b1) * g
        s = b2 * s + (1 - b2) * (g - m) ** 2 + eps_root
        yield x


def ademamix(x, oracle, lr, b3, alpha=5.0, b1=0.9, b2=0.999):
    fast = slow = v = 0
    for t in steps():
        g = oracle(x)[1]
        fast, slow = b1 * fast + (1 - b1) * g, b3 * slow + (1 - b3) * g
        v = b2 * v + (1 - b2) * g**2
        x = x - lr * (fast / (1 - b1**t) + alpha * slow) / (np.sqrt(v / (1 - b2**t)) + 1e-8)
        yield x


def simplified_ademamix(x, oracle, lr, alpha, b1=0.99, b2=0.95):
    m = v = 0
    for t in steps():
        g = oracle(x)[1]
        m, v = b1 * m + g, b2 * v + (1 - b2) * g**2
        x = x - lr * (m + alpha * g) / (np.sqrt(v / (1 - b2**t)) + 1e-8)
        yield x


def adopt(x, oracle, lr, b1=0.9, b2=0.9999):
    m, v = 0, oracle(x)[1] ** 2
    for t in steps():
        yield x
        g = oracle(x)[1]
        m = b1 * m + (1 - b1) * np.clip(g / np.maximum(np.sqrt(v), 1e-6), -(t**0.25), t**0.25)
        x, v = x - lr * m, b2 * v + (1 - b2) * g**2


def cocob(x, oracle, alpha):
    start, largest, sizes, reward, theta = x, 1e-8, 0, 0, 0
    while True:
        g = -oracle(x)[1]
        largest, sizes, theta = np.maximum(largest, abs(g)), sizes + abs(g), theta + g
        reward = np.maximum(reward + (x - start) * g, 0)
        fraction = theta / (largest * np.maximum(sizes + largest, alpha * largest))
        x = start + fraction * (largest + reward)
        yield x


def dadapt_adamw(x, oracle, estim_lr0, b1=0.9, b2=0.999):
    d, b3, m, v, s, r = estim_lr0, b2**0.5, 0, 0, 0, 0
    for t in steps():
        g, rate = oracle(x)[1], d * np.sqrt(1 - b2**t) / (1 - b1**t)
        r = b3 * r + (1 - b3) * rate * np.sum(g * s / (np.sqrt(v) + 1e-8))
        m, v = b1 * m + (1 - b1) * rate * g, b2 * v + (1 - b2) * g**2
        s = b3 * s + (1 - b3) * rate * g
        x, d = x - m / (np.sqrt(v) + 1e-8), max(d, r / ((1 - b3) * norm(s, 1)))
        yield x


def prodigy(x, oracle, estim_lr0, weight_decay, safeguard_warmup, b1=0.9, b2=0.999):
    start, d, b3, m, v, s, r = x, estim_lr0, b2**0.5, 0, 0, 0, 0
    for t in steps():
        g, rate = oracle(x)[1], d * np.sqrt(1 - b2**t) / (1 - b1**t)
        m, v = b1 * m + (1 - b1) * d * g, b2 * v + (1 - b2) * (d * g) ** 2
        r = b3 * r + (1 - b3) * rate * d * g @ (start - x)
        s = b3 * s + (1 - b3) * (d if safeguard_warmup else rate) * d * g
        d = max(d, r / norm(s, 1))
        x = x - rate * (m / (np.sqrt(v) + d * 1e-8) + weight_decay * x)
        yield x


def dog(x, oracle, init_step):
    start, r, squares = x, init_step[1] * (1 + norm(x)), 1e-8
    while True:
        g = oracle(x)[1]
        r, squares = max(r, norm(x - start)), squares + g @ g
        x = x - r / np.sqrt(squares) * g
        yield x


def dowg(x, oracle, eps=1e-4):
    start, r, v = x, eps**0.5, 0
    while True:
        g, r = oracle(x)[1], max(r, norm(x - start))
        v += r**2 * g @ g
        x = x - r**2 / (np.sqrt(v) + eps) * g
        yield x


def madgrad(x, oracle, lr, momentum=0.9, eps=1e-6):
    start, s, v = x, 0, 0
    for t in steps():
        g, weight = oracle(x)[1], (lr + eps) * np.sqrt(t)
        s, v = s + weight * g, v + weight * g**2
        x = momentum * x + (1 - momentum) * (start - s / (np.cbrt(v) + eps))
        yield x


def momo(x, oracle, lr, weight_decay):
    f = d = gamma = 0
    for t in steps():
        (loss, g), beta, growth = oracle(x), 0.9 * (t > 1), 1 + lr * weight_decay
        f, d = beta * f + (1 - beta) * loss, beta * d + (1 - beta) * g
        gamma = beta * gamma + (1 - beta) * g @ x
        x = (x - min(lr, max(growth * (f - gamma) + d @ x, 0) / (d @ d)) * d) / growth
        yield x


def momo_adam(x, oracle, lr, weight_decay, lower_bound, b1=0.9, b2=0.999):
    f = d = gamma = v = 0
    for t in steps():
        (loss, g), rho, growth = oracle(x), 1 - b1**t, 1 + lr * weight_decay
        f, d, v = b1 * f + (1 - b1) * loss, b1 * d + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        gamma = b1 * gamma + (1 - b1) * g @ x
        direction = d / (np.sqrt(v / (1 - b2**t)) + 1e-8)
        gap = max(growth * (f - rho * lower_bound - gamma) + d @ x, 0)
        x = (x - min(lr / rho, gap / (d @ direction)) * direction) / growth
        yield x


def schedule_free_sgd(y, oracle, lr, warmup_steps, b1=0.9):
    x, z, weights = y, y, 0
    for t in steps():
        rate = lr * min(1, t / warmup_steps)
        z, weights = z - rate * oracle(y)[1], weights + rate**2
        x = x + rate**2 / weights * (z - x)
        y = b1 * x + (1 - b1) * z
        yield y


def sophia(x, oracle, lr, gamma, update_interval, b1=0.965, b2=0.99):
    """For the loss `sum(x**4) / 4`, whose Hessian is diagonal."""
    m = h = 0
    for t in steps():
        m = b1 * m + (1 - b1) * oracle(x)[1]
        if (t - 1) % update_interval == 0:
            h = b2 * h + (1 - b2) * 3 * x**2
        x = x - lr * 1e-4 * x - lr * np.clip(m / np.maximum(gamma * h, 1e-8), -1, 1)
        yield x
