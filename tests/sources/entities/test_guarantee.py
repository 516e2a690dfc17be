"""The certified precision, where the entities of a text err together."""

from scipy import stats

from benchmarks.methods.entities import CONFIDENCE, simulated

DRAWS = 100


def test_it_holds_because_a_text_counts_once():
    allowed = stats.binom.isf(0.01, DRAWS, 1 - CONFIDENCE) / DRAWS
    certified, missed = simulated("documents", DRAWS, by_text=True)
    assert certified > 0.2 and missed <= allowed < simulated("documents", DRAWS, by_text=False)[1]
