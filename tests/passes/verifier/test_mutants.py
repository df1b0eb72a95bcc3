"""Every mutant that the verifier accepts computes what the correct program does."""

import random

import pytest

from tests.support.jobs import run_ok
from tests.support.mutants import is_caught, mutants_of
from tests.support.program_oracle import outcome
from tests.support.programs import CASES, compiled


@pytest.mark.slow
def test_the_score_has_no_harmful_mutant_that_is_missed(tmp_path):
    print(run_ok(["-m", "tools.mutation_score"], 1, tmp_path, timeout=7200)[0].output)


@pytest.mark.parametrize("name", CASES)
def test_only_harmless_mutants_survive(name):
    correct = compiled(name)
    expected = outcome(correct.program, correct)
    assert expected is not None
    chosen = random.Random(name).sample(list(mutants_of(correct)), 70)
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


@pytest.mark.parametrize("name", ["sharded", "batch-norm"])
def test_the_oracle_sees_harm_in_another_resharding(name):
    correct = compiled(name)
    expected = outcome(correct.program, correct)
    mutants = (mutant for mutant in mutants_of(correct) if mutant.kind == "re-shard")
    assert any(outcome(mutant.build(), correct) != expected for mutant in mutants)


@pytest.mark.parametrize("kind", ["drop", "double", "move"])
def test_the_oracle_sees_harm_to_an_allreduce_among_tensor_ranks(kind):
    correct = compiled("split-words")
    expected = outcome(correct.program, correct)
    mutants = (m for m in mutants_of(correct) if m.kind == kind and " in F " in m.description)
    own = (m for m in mutants if kind == "move" or " all_reduce(" in m.description)
    assert any(outcome(mutant.build(), correct) != expected for mutant in own)
