"""The matrix rules in float64 NumPy. Each maps gradients of inputs by outputs to directions."""

import numpy as np
from numpy.linalg import inv, norm


def polar(m):
    u, _, vh = np.linalg.svd(m, full_matrices=False)
    return u @ vh


def with_rms(x, rms=0.2):
    return x * rms * x.size**0.5 / norm(x)


def muon(grads, b1):
    m = 0
    for g in grads:
        m = b1 * m + g
        yield 0.2 * max(g.shape) ** 0.5 * polar(b1 * m + g)


def normuon(grads, b1, b2):
    m = v = 0
    for g in grads:
        m = b1 * m + (1 - b1) * g
        o = polar(m)
        v = b2 * v + (1 - b2) * (o**2).mean(axis=0)
        yield with_rms(o / (v**0.5 + 1e-8))


def soap(grads, b1, b2, b3, eps, every, kl=False, max_size=np.inf):
    """The momentum and the covariances stay in the original basis here, as in the papers."""
    sizes = grads[0].shape
    q, s, m, v = [np.eye(n) for n in sizes], [np.zeros((n, n)) for n in sizes], 0, 0
    for t, g in enumerate(grads, 1):
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * (q[0].T @ g @ q[1]) ** 2
        rotated = q[0].T @ m @ q[1] / (1 - b1**t)
        yield q[0] @ (rotated / ((v / (1 - b2**t)) ** 0.5 + eps)) @ q[1].T

        whiten = [np.eye(n) for n in sizes]
        for i in (0, 1) if kl and t > 1 else ():
            values = np.diag(q[i].T @ s[i] @ q[i])
            values = (1 - b3**t) * values / values.mean() + b3**t + 1e-4
            whiten[i] = q[i] / values @ q[i].T
        if kl and t == 1:
            whiten = [w / (b3 + 1e-4) for w in whiten]
        s = [b3 * s[0] + (1 - b3) * g @ whiten[1] @ g.T, b3 * s[1] + (1 - b3) * g.T @ whiten[0] @ g]
        for i, n in enumerate(sizes):
            if (t <= every or t % every == 0) and n <= max_size:
                order = np.argsort(-np.diag(q[i].T @ s[i] @ q[i]))
                damped = s[i] + 1e-4 * np.trace(s[i]) / n * np.eye(n)
                new = np.linalg.qr(damped @ q[i][:, order])[0]
                shares = (q[i].T @ new) ** 2
                v, q[i] = (v @ shares if i else shares.T @ v), new


def shampoo(grads, b1, b2, eps, damping, every, root=4):
    def inverse_root(s):
        values, vectors = np.linalg.eigh(s + damping * np.trace(s) / len(s) * np.eye(len(s)))
        return vectors * values ** (-1 / root) @ vectors.T

    m = v = left = right = 0
    for t, g in enumerate(grads, 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        left, right = b2 * left + (1 - b2) * g @ g.T, b2 * right + (1 - b2) * g.T @ g
        if t <= every or t % every == 0:
            roots = inverse_root(left), inverse_root(right)
        adam = m / (1 - b1**t) / ((v / (1 - b2**t)) ** 0.5 + eps)
        direction = roots[0] @ m @ roots[1]
        yield direction * norm(adam) / norm(direction)


def kron(grads, b1, rate, damping, every):
    """The expectation over noise is a sum over the matrices that have a single 1."""
    rows, columns = grads[0].shape
    units = np.eye(rows * columns).reshape(-1, rows, columns)
    left, right, m = np.eye(rows), np.eye(columns), 0

    def step(q, a, b):
        first, second = (sum(x @ x.T for x in xs) for xs in (a, b))
        both = first + second
        row = both[np.argmax(norm(both, axis=1))]
        return q - rate * np.triu(first - second) @ q * norm(row) / norm(row @ both)

    for t, g in enumerate(grads, 1):
        m = b1 * m + (1 - b1) * g
        if t <= every or t % every == 0:
            a = left @ np.array([with_rms(m, 1), *(damping**0.5 * units)]) @ right.T
            b = inv(left).T @ units @ inv(right)
            left, right = step(left, a, b), step(right, a.mT, b.mT)
        yield with_rms(left.T @ left @ m @ right.T @ right)
