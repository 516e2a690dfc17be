"""`fuse`: what it says of the cheap source, and its intervals from cross-validation. The sources take turns."""

import numpy as np

import calibrant
from benchmarks.methods.fuse_simulations import CHEAP, GOLD, SOURCES, World, part, trust
from benchmarks.promises.cases import Case, misses
from calibrant.methods.fusion.fitting import FUSED, Fusion
from calibrant.methods.fusion.signal import LEVEL
from calibrant.methods.fusion.trust import counted_agreement


def source(seed: int) -> str:
    return list(SOURCES)[seed % len(SOURCES)]


def coin_flips(seed: int) -> dict[str, bool]:
    """On odd seeds each cheap row is there three times."""
    world = World("coin flips", seed)
    cheap = part(world.draw(200), np.tile(np.arange(200), 1 + 2 * (seed % 2)))
    return {"they tell nothing": Fusion(world.rows(world.draw(GOLD), cheap), seed).informative}


def counted(seed: int) -> dict[str, bool]:
    world = World(source(seed), seed)
    both, (_, gold, cheap) = world.draw(40), world.draw(10_000)
    rows = world.rows(both, both)
    return misses(
        {"agreement": counted_agreement(rows, rows.groups)[0]}, {"agreement": (gold == cheap).mean()}
    )


def inferred(seed: int) -> dict[str, bool]:
    found = trust(source(seed), seed)
    return {"agreement": not found["covered"]} if found["given"] else {}


def cross_validated(seed: int) -> dict[str, bool]:
    """The truth is the saved predictor's score on new rows."""
    world = World(source(seed), seed)
    gold, cheap, (x, truth, _) = world.draw(60), world.draw(CHEAP), world.draw(10_000)
    result = calibrant.fuse(gold=gold[:2], cheap=cheap[::2], seed=seed)
    right = result.best.predict(x)[["p_0", "p_1"]].to_numpy()[np.arange(len(x)), truth]
    true = {"accuracy": (right > 0.5).mean(), "nll": -np.log(right).mean()}
    return misses(result.results["methods"][FUSED]["metrics"]["val"], true)


CASES = [
    Case("fuse, coin flips as cheap labels", coin_flips, LEVEL),
    Case("fuse, 40 items in both files", counted),
    Case("fuse, no item in both files", inferred),
    Case("fuse, cross-validation on 60 gold rows", cross_validated, draws=40),
]
