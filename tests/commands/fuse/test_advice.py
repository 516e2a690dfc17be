"""The advice, on simulations whose truth is known."""

from dataclasses import replace

import pytest
import torch

from calibrant.methods.fusion.budget import Forecast
from calibrant.methods.fusion.classifier import Classifier, expected_sigmoid
from calibrant.methods.fusion.exact import exact_posterior
from calibrant.methods.fusion.kernel import FusionRows, Kernel
from calibrant.methods.fusion.queries import next_rows
from calibrant.methods.fusion.signal import has_signal
from calibrant.methods.fusion.trust import assess_trust
from tests.commands.fuse.worlds import double, labelled, points

KERNEL = Kernel(2.0, 1.0, 1.0, rho=1.0, gap_variance=0.3, gap_length=1.0, gap_offset=0.1)


def trust(rows, items=None):
    gold = rows.take(rows.gold)
    alone = exact_posterior(Kernel(30.0, 1.0), replace(gold, gold=~gold.gold))
    return assess_trust(rows, rows.groups if items is None else items, Classifier(alone, 1.0), 0)


@pytest.mark.parametrize("flips", [0.1, 0.3, 0.5, 0.9])
def test_agreement_is_inferred_with_no_item_in_both_sets(flips):
    found = trust(labelled(200, 2000, flips))
    low, high = found.agreement["low"], found.agreement["high"]
    assert found.basis == "inferred" and low <= 1 - flips <= high and high - low < 0.4
    assert found.agreement["value"] == pytest.approx(1 - flips, abs=0.08)


def test_the_inferred_range_holds_when_the_mistakes_follow_a_pattern():
    """A rule that errs only near the boundary follows the classifier as closely as the gold labels do."""
    for seed in range(5):
        rows = labelled(200, 1000, 0.0, seed)
        rule = (rows.x[:, :1] > 0).double()
        found = trust(replace(rows, y=torch.where(rows.gold[:, None], rows.y, rule))).agreement
        assert found["low"] <= (rule == rows.y).double().mean() < found["value"] <= found["high"]


def signal(rows, seed=0):
    gold = rows.take(rows.gold)
    alone = exact_posterior(Kernel(30.0, 1.0), replace(gold, gold=~gold.gold))
    return has_signal(rows.take(~rows.gold), Classifier(alone, 1.0), seed)


@pytest.mark.parametrize("copies", [1, 4])
def test_coin_flips_seldom_pass_for_a_signal(copies):
    order = torch.cat([torch.arange(30), torch.arange(30, 90).repeat(copies)])
    assert sum(signal(labelled(30, 60, 0.5, seed).take(order), seed) for seed in range(30)) <= 2


def test_a_signal_is_found_even_where_the_gold_rows_show_none():
    assert all(signal(labelled(30, 400, 0.3, seed)) for seed in range(3))
    rows = labelled(10, 600)
    squares = (rows.x * 2).floor().sum(1, keepdim=True) % 2
    assert signal(replace(rows, y=squares))


def test_agreement_is_unknown_when_the_features_say_nothing():
    found = trust(replace(labelled(60, 200), x=points(260, 77)))
    assert found.basis == "unknown" and found.agreement["value"] is None


def test_agreement_is_counted_over_items_and_not_over_ratings():
    gold = labelled(40, 0)
    rows = gold.take(torch.cat([torch.arange(40), torch.arange(40), torch.zeros(30, dtype=torch.long)]))
    is_gold = torch.arange(110) < 40
    wrong = (~is_gold & (rows.groups < 10))[:, None]
    found = trust(replace(rows, gold=is_gold, y=torch.where(wrong, 1 - rows.y, rows.y)))
    assert (found.basis, found.pairs, found.agreement["value"]) == ("counted", 40, 0.75)


def from_the_prior(kernel, gold, cheap, seed):
    x, is_gold = points(gold + cheap, seed, 3), torch.arange(gold + cheap) < gold
    prior = kernel.between(torch.cdist(x, x).square(), is_gold, is_gold) + 1e-6 * torch.eye(len(x))
    generator = torch.Generator().manual_seed(seed + 500)
    latent = torch.linalg.cholesky(prior) @ torch.randn(len(x), generator=generator, dtype=torch.float64)
    y = torch.rand(len(x), generator=generator) < latent.sigmoid()
    return FusionRows(x, y[:, None].double(), is_gold, torch.arange(len(x)))


@pytest.mark.parametrize(("gold", "cheap"), [(150, 0), (0, 300), (50, 150)])
def test_the_forecast_variance_is_what_buying_the_labels_leaves(gold, cheap):
    rows, place, x = from_the_prior(KERNEL, 180, 360, 0), torch.arange(540), points(400, 7, 3)

    def held(more_gold, more_cheap):
        return rows.take((place < 30 + more_gold) | ((place >= 180) & (place < 240 + more_cheap)))

    forecast = Forecast(exact_posterior(KERNEL, held(0, 0)), held(0, 0), 0)
    left = exact_posterior(KERNEL, held(gold, cheap)).latent(x)[1].mean().item()
    assert forecast.variance(gold, cheap) == pytest.approx(left, rel=0.2)
    assert forecast.variance(0, 0) > 1.25 * left


@pytest.mark.parametrize(
    ("changes", "gold_cost", "shares"),
    [
        ({"rho": 0.0}, 50, (1, 1)),
        ({}, 1, (1, 1)),
        ({"gap_variance": 0.0, "gap_offset": 0.0}, 10, (0, 0)),
        ({}, 10, (0.3, 0.9)),
    ],
    ids=["useless cheap labels", "equal prices", "perfect cheap labels", "in between"],
)
def test_the_best_mix_follows_quality_and_price(changes, gold_cost, shares):
    kernel = replace(KERNEL, **changes)
    rows = from_the_prior(kernel, 20, 40, 1)
    mixes = Forecast(exact_posterior(kernel, rows), rows, 0).mixes(1000, gold_cost, 1)
    assert all(mix.gold * gold_cost + mix.cheap == 1000 for mix in mixes)
    assert shares[0] <= max(mixes, key=lambda mix: mix.gain).gold * gold_cost / 1000 <= shares[1]


def test_the_first_row_listed_is_among_the_best_by_brute_force():
    """Refit with each row and each label that it may get, and measure the entropy that is left."""
    rows, x = from_the_prior(KERNEL, 10, 20, 2), points(30, 3, 3)
    posterior = exact_posterior(KERNEL, rows)

    def entropy_after(row, label):
        more = FusionRows(x[row][None], double([[label]]), torch.tensor([True]), torch.tensor([99]))
        both = FusionRows(
            *(torch.cat(pair) for pair in zip(vars(rows).values(), vars(more).values(), strict=True))
        )
        probs = expected_sigmoid(*exact_posterior(KERNEL, both).latent(x))
        return torch.nn.functional.binary_cross_entropy(probs, probs).item()

    probs = expected_sigmoid(*posterior.latent(x))[:, 0].tolist()
    left = double(
        [p * entropy_after(row, 1) + (1 - p) * entropy_after(row, 0) for row, p in enumerate(probs)]
    )
    chosen, values = next_rows(posterior, x, 100, 0)
    assert chosen[0] in left.argsort()[:3]
    assert sorted(chosen.tolist()) == list(range(30)) and values[0] == 1 > values[-1]


def test_the_list_moves_on_from_a_cluster_that_it_has_covered():
    kernel, rows = replace(KERNEL, gap_variance=20.0), from_the_prior(KERNEL, 10, 20, 2)
    x = torch.cat([points(12, 0, 3) / 100 + 9, points(11, 1, 3) / 100 - 9])
    chosen, _ = next_rows(exact_posterior(kernel, rows), x, 2, 0)
    assert chosen[0] < 12 <= chosen[1]
