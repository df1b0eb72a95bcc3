"""Terms that are equal by arithmetic are one object, and others are not."""

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from passes.verifier.terms import MICRO_BATCH, REPLICA, VARYING, Terms


def make(micro_batches=4, replicas=3):
    terms = Terms(micro_batches, replicas)
    return terms, terms.apply("x", (), VARYING), terms.apply("steady")


def test_factors_cancel_exactly():
    t, x, y = make()
    assert t.times(t.times(x, t.constant(1 / 49)), t.constant(49)) is x
    assert t.ratio(t.times(y, x), y) is x
    assert t.times(x, t.constant(1 + 1e-12)) is not x


def test_what_is_steady_moves_out_of_a_sum():
    t, x, y = make()
    assert t.total(t.times(x, y), MICRO_BATCH) is t.times(y, t.total(x, MICRO_BATCH))
    assert t.total(t.times(x, t.rows), MICRO_BATCH) is not t.times(t.rows, t.total(x, MICRO_BATCH))


def test_a_second_sum_over_replicas_multiplies():
    t, x, _ = make()
    once = t.total(t.total(x, MICRO_BATCH), REPLICA)
    assert t.total(once, REPLICA) is t.times(once, t.constant(3))


def test_the_number_of_micro_batches_that_run_is_unknown():
    t, _, y = make()
    assert t.total(y, MICRO_BATCH) is not t.times(y, t.constant(4))
    t, x, _ = make(micro_batches=1)
    assert t.total(x, MICRO_BATCH) is x


def test_only_a_linear_function_lets_a_factor_out():
    t, x, y = make()
    plain, scaled = (x, t.seed), (x, t.times(t.seed, y))
    assert t.apply_linear("f", scaled) is t.times(t.apply_linear("f", plain), y)
    assert t.apply("g", scaled) is not t.times(t.apply("g", plain), y)


leaves = st.sampled_from(["x", "y", "seed", 0, 1, -1, 2])
trees = st.recursive(leaves, lambda t: st.tuples(st.sampled_from("+*"), t, t), max_leaves=6)


def evaluate(tree, leaf, plus, times):
    if not isinstance(tree, tuple):
        return leaf(tree)
    a, b = (evaluate(each, leaf, plus, times) for each in tree[1:])
    return plus(a, b) if tree[0] == "+" else times(a, b)


@seed(0)
@settings(max_examples=50, deadline=None, database=None)
@given(st.lists(trees, min_size=20, max_size=20))
def test_one_term_never_stands_for_two_numbers(expressions):
    t, x, y = make()
    symbols, numbers = {"x": x, "y": y, "seed": t.seed}, {"x": 1009, "y": 10**9 + 7, "seed": 1}
    seen = {}
    for tree in expressions:
        term = evaluate(
            tree, lambda n: symbols.get(n) or t.constant(n), lambda *a: t.plus(a), t.times
        )
        number = evaluate(tree, lambda n: numbers.get(n, n), int.__add__, int.__mul__)
        assert seen.setdefault(term, number) == number
