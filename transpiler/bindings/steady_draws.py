"""Makes Paddle's common random ops give one value, in eager mode and in a graph alike."""

from typing import Any

from transpiler.bindings.patching import Patches, Plain

# For each op, its positional arguments with the randomness taken out.
STEADY = {
    "dropout": lambda x, seed, rate, *rest: (x, seed, 0.0, *rest),
    "gaussian": lambda shape, mean, std, *rest: (shape, mean + std / 2, 0.0, *rest),
    "randint": lambda low, high, *rest: (low, low + 1, *rest),
    "rnn": lambda *given: (*given[:5], 0.0, *given[6:]),
    "uniform": lambda shape, dtype, low, high, *rest: (
        shape,
        dtype,
        *[(low + 3 * high) / 4] * 2,
        *rest,
    ),
}


def steady(context: None, name: str, plain: Plain, /, *args: Any, **kwargs: Any) -> Any:
    return plain(*STEADY[name](*args), **kwargs)


PATCHES = (Patches("paddle._C_ops", "|".join(STEADY), steady, "Gives one value, to compare."),)
