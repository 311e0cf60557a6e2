"""Optax's top-level optimizers."""

from tests.contract.cases.parts import feeding, in_a_bowl, is_matrix, pair, schedule

CASES = {
    "adabelief": lambda lib: lib.adabelief(0.1, eps_root=1e-3, weight_decay=0.1, nesterov=True),
    "adadelta": lambda lib: lib.adadelta(1.0, eps=1e-2, weight_decay=0.1),
    "adafactor": lambda lib: lib.adafactor(
        schedule, 3, momentum=0.5, dtype_momentum=None, weight_decay_rate=0.01
    ),
    "adamax": lambda lib: pair(lib, lib.adamaxw(0.1, weight_decay=0.1), lib.adamax(0.1)),
    "adan": lambda lib: lib.adan(0.1, weight_decay=0.1),
    "amsgrad": lambda lib: lib.amsgrad(0.1, b2=0.9),
    "lars": lambda lib: lib.lars(0.1, 0.1, trust_coefficient=0.5, trust_ratio_mask=is_matrix),
    "lbfgs": lambda lib: lib.lbfgs(0.1, memory_size=3, linesearch=None),
    "linesearch-backtracking": lambda lib: in_a_bowl(
        lib,
        lib.chain(lib.scale(-1.0), lib.scale_by_backtracking_linesearch(9, 0.5, store_grad=True)),
    ),
    "linesearch-zoom": lambda lib: in_a_bowl(
        lib, lib.chain(lib.scale(-1.0), lib.scale_by_zoom_linesearch(9, curv_rtol=0.1))
    ),
    "lion": lambda lib: lib.lion(0.1),
    "nadam": lambda lib: pair(lib, lib.nadamw(0.1, weight_decay=0.1), lib.nadam(0.1)),
    "novograd": lambda lib: lib.novograd(0.1, weight_decay=0.1),
    "optimistic": lambda lib: pair(
        lib, lib.optimistic_adam_v2(0.1, beta=0.5), lib.optimistic_gradient_descent(0.1, 0.7, 0.4)
    ),
    "optimistic_adam": lambda lib: lib.optimistic_adam(0.1, 0.05),
    "polyak_sgd": lambda lib: feeding(
        lib, lib.polyak_sgd(0.2, f_min=-1.0, eps=0.1), lambda grads, params: dict(value=2.0)
    ),
    "radam": lambda lib: lib.radam(0.1, b2=0.9),
    "rprop": lambda lib: lib.rprop(0.1),
    "scale_by_distance_over_gradients": lambda lib: lib.scale_by_distance_over_gradients(
        0.1, param_dtype=None
    ),
    "signum": lambda lib: pair(lib, lib.signum(0.1), lib.sign_sgd(0.1)),
    "sm3": lambda lib: lib.sm3(0.1),
    "yogi": lambda lib: lib.yogi(0.1, b2=0.5),
}

_SEARCHES = {"half_precision_values": "A search evaluates the parameters as they will be rounded."}

EXEMPT = {
    "linesearch-backtracking": _SEARCHES,
    "linesearch-zoom": _SEARCHES,
    "adan": {"optax_values": "Optax extrapolates by 1 - b2, and the paper by b2."},
    "rprop": {"optax_values": "Optax emits each step one call late."},
}
