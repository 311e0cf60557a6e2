"""The transformations that the others are built from."""

import mylib
from tests.contract.cases.parts import NOISY, by_rank, is_matrix, schedule


def _groups(lib):
    return {"matrix": lib.adam(0.1), "rest": lib.sgd(0.1, momentum=0.5)}


CASES = {
    "adagrad": lambda lib: lib.adagrad(0.1),
    "adam": lambda lib: lib.adam(0.1),
    "adamw": lambda lib: lib.adamw(schedule, weight_decay=0.1, mask=is_matrix),
    "add_decayed_weights": lambda lib: lib.add_decayed_weights(schedule),
    "add_noise": lambda lib: lib.add_noise(0.1, 0.55, key=3),
    "apply_every": lambda lib: lib.apply_every(2),
    "chain": lambda lib: lib.chain(lib.clip_by_global_norm(1.0), lib.adamw(schedule)),
    "clip": lambda lib: lib.clip(0.5),
    "clip_by_global_norm": lambda lib: lib.clip_by_global_norm(1.0),
    "freeze": lambda lib: lib.freeze(is_matrix),
    "fromage": lambda lib: lib.fromage(0.1),
    "fromage-scheduled": lambda lib: lib.fromage(schedule),
    "identity": lambda lib: lib.identity(),
    "lamb": lambda lib: lib.lamb(0.1, weight_decay=0.1),
    "masked": lambda lib: lib.masked(lib.trace(0.9), is_matrix),
    "named_chain": lambda lib: lib.named_chain(("z", lib.trace(0.9)), ("a", lib.clip(1.0))),
    "noisy_sgd": lambda lib: lib.noisy_sgd(0.1, key=3),
    "partition": lambda lib: lib.partition(_groups(lib), by_rank),
    "rmsprop": lambda lib: lib.rmsprop(0.1),
    "rmsprop-centered": lambda lib: lib.rmsprop(schedule, centered=True, momentum=0.5),
    "scale": lambda lib: lib.scale(-0.3),
    "scale_by_adam": lambda lib: lib.scale_by_adam(0.8, 0.99, 1e-3, 1e-2, nesterov=True),
    "scale_by_learning_rate": lambda lib: lib.scale_by_learning_rate(0.1),
    "scale_by_rms": lambda lib: lib.scale_by_rms(0.8, 1e-2, 0.5, False, True),
    "scale_by_rss": lambda lib: lib.scale_by_rss(0.0, 1e-2),
    "scale_by_schedule": lambda lib: lib.scale_by_schedule(schedule),
    "scale_by_stddev": lambda lib: lib.scale_by_stddev(0.8, 1e-2, 0.5, True, True),
    "scale_by_trust_ratio": lambda lib: lib.scale_by_trust_ratio(2.0, 0.5, 0.1),
    "selective_transform": lambda lib: lib.selective_transform(
        lib.adamw(0.1), freeze_mask=is_matrix if lib is mylib else {"b": False, "w": True}
    ),
    "set_to_zero": lambda lib: lib.set_to_zero(),
    "sgd": lambda lib: lib.sgd(0.1, momentum=0.9, nesterov=True),
    "trace": lambda lib: lib.trace(0.9),
    "with_extra_args_support": lambda lib: lib.with_extra_args_support(lib.trace(0.9)),
}

EXEMPT = {
    "add_decayed_weights": {"coming_to_rest": "With no minus sign after it, it is a growth."},
    "add_noise": NOISY,
    "noisy_sgd": NOISY,
}
