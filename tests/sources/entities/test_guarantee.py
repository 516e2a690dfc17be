"""The certified precision, where the entities of a text err together."""

from benchmarks.methods.entities import CONFIDENCE, simulated

DRAWS = 40


def test_it_holds_because_a_text_counts_once():
    certified, missed = simulated("documents", DRAWS, by_text=True)
    assert certified and missed <= 1 - CONFIDENCE < simulated("documents", DRAWS, by_text=False)[1]
