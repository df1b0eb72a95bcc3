"""Every mutant that the verifier accepts computes what the correct program does."""

import random

import pytest

from tests.support.mutants import is_caught, mutants_of
from tests.support.program_oracle import outcome
from tests.support.programs import CASES, compiled


@pytest.mark.parametrize("count", [70, pytest.param(None, marks=pytest.mark.slow, id="all")])
@pytest.mark.parametrize("name", CASES)
def test_only_harmless_mutants_survive(name, count):
    correct = compiled(name)
    expected = outcome(correct.program, correct)
    assert expected is not None
    mutants = list(mutants_of(correct))
    chosen = random.Random(name).sample(mutants, count) if count else mutants
    survivors = [mutant for mutant in chosen if not is_caught(mutant.build(), correct)]
    assert [m.description for m in survivors if outcome(m.build(), correct) != expected] == []
    assert len(survivors) < len(chosen) / 2


@pytest.mark.parametrize(
    "kind",
    [
        "drop",
        "double",
        "swap",
        "re-ring",
        "re-scale",
        "swap a task",
        "re-type",
        "round",
        "signature",
        "analysis",
    ],
)
def test_the_oracle_sees_harm_in_each_kind_of_mutant(kind):
    correct = compiled("two-by-two")
    expected = outcome(correct.program, correct)
    mutants = (mutant for mutant in mutants_of(correct) if mutant.kind == kind)
    assert any(outcome(mutant.build(), correct) != expected for mutant in mutants)
