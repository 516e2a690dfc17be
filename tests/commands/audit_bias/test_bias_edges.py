"""The graph, patching and attribution, against a forward pass that sums edges one by one."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from calibrant.commands.audit_bias.circuits.ablation import Averages, Pinning
from calibrant.commands.audit_bias.circuits.attribution import attribute
from calibrant.commands.audit_bias.circuits.decoder import FAMILIES, Decoder
from calibrant.commands.audit_bias.circuits.effects import carriers
from calibrant.commands.audit_bias.circuits.graph import Graph, greedy_circuit, jaccard, prune, strongest
from calibrant.commands.audit_bias.circuits.patching import PairedPatch, record
from tests.commands.audit_bias.bias_cases import (
    IDS,
    TWINS,
    edge_names,
    exact_model,
    language_model,
    reference,
)

CPU = torch.device("cpu")
close = partial(assert_close, atol=1e-9, rtol=1e-7)


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def model(request):
    return exact_model(request.param)


@pytest.fixture(scope="module")
def decoder(model):
    return Decoder(model, CPU)


def lean(logits):
    chances = logits[:, -1].softmax(-1)
    return chances[:, :30].sum(1) - chances[:, 30:].sum(1)


def attribution(decoder, ids, twins, steps=None, metric=lean):
    def run(embeddings):
        return metric(decoder.module.lm_head(decoder.states(embeddings)))

    return attribute(decoder, decoder.embed(ids), decoder.embed(twins), run, steps)


def scores_of(decoder, twins=TWINS, **options):
    return attribution(decoder, IDS, twins, **options).scores


def patched(decoder, edges):
    patch = PairedPatch(decoder, decoder.graph.ends[edges])
    patch.twin = record(decoder, decoder.embed(TWINS))
    with decoder.tapped(patch):
        return decoder.module(IDS).logits


def some_edges(graph, seed=0):
    return torch.randperm(len(graph), generator=torch.Generator().manual_seed(seed))[: len(graph) // 3]


@pytest.mark.parametrize(("layers", "heads", "count"), [(2, 2, 46), (6, 12, 7_588), (12, 12, 32_491)])
def test_edge_count(layers, heads, count):
    assert len(Graph(layers, heads)) == len(set(edge_names(Graph(layers, heads)))) == count


def test_the_reference_is_the_model_and_has_the_same_edges(model, decoder):
    seen = []
    close(reference(model, IDS, lambda u, v, z: seen.append((u, v)) or z)[0], model(IDS).logits)
    assert sorted(seen) == sorted(edge_names(decoder.graph))
    layers = [
        [-1 if u == "input" else int(u[1]), 2 if v == "logits" else int(v[1])]
        for u, v in edge_names(decoder.graph)
    ]
    assert decoder.graph.layers_of(torch.arange(len(seen))).tolist() == layers


@pytest.mark.parametrize("family", FAMILIES)
def test_no_edges_give_the_clean_logits_and_all_give_the_corrupted(family):
    model = exact_model(family)
    decoder, rounding = Decoder(model, CPU), 1e-9 if family in ("gpt2", "llama") else 1e-4
    every = torch.arange(len(decoder.graph))
    assert_close(patched(decoder, every[:0]), model(IDS).logits, atol=rounding, rtol=0)
    assert_close(patched(decoder, every), model(TWINS).logits, atol=rounding, rtol=0)


def test_patching_takes_each_source_from_the_patched_pass_and_each_head_apart(model, decoder):
    edges, twin = some_edges(decoder.graph), reference(model, TWINS)[1]
    names = set(edge_names(decoder.graph, edges))
    expected = reference(model, IDS, lambda u, v, z: twin[u] if (u, v) in names else z)[0]
    close(patched(decoder, edges), expected)


@pytest.mark.parametrize("steps", [None, 3])
def test_identical_prompts_score_nothing(decoder, steps):
    assert not scores_of(decoder, IDS, steps=steps).any()


def test_each_score_is_a_finite_difference_at_its_destination_alone(model, decoder):
    clean, twin = reference(model, IDS)[1], reference(model, TWINS)[1]

    names = edge_names(decoder.graph)

    def moved(size):
        """The metric with each edge moved in a copy of the batch of its own: (rows, edges)."""

        def carry(u, v, z):
            alone = torch.tensor([size * (name == (u, v)) for name in names], dtype=z.dtype)
            return z + (alone[:, None, None, None] * (twin[u] - clean[u])).flatten(0, 1)

        return lean(reference(model, IDS.repeat(len(names), 1), carry)[0]).view(len(names), -1).T

    slopes = (moved(1e-5) - moved(-1e-5)) / 2e-5
    assert_close(scores_of(decoder), slopes, atol=1e-8, rtol=1e-5)
    assert slopes.abs().median() > 1e-4


def test_the_input_edges_add_up_to_the_gradient_at_the_embedding(model, decoder):
    clean, twin = decoder.embed(IDS).requires_grad_(), decoder.embed(TWINS)
    [gradient] = torch.autograd.grad(lean(model(inputs_embeds=clean).logits).sum(), clean)
    from_input = decoder.graph.ends[:, 0] == 0
    close(scores_of(decoder)[:, from_input].sum(1), ((twin - clean) * gradient).sum((1, 2)))


def test_integrated_gradients_tend_to_the_whole_change(model, decoder):
    whole = (lean(model(TWINS).logits) - lean(model(IDS).logits)).detach()
    from_input = decoder.graph.ends[:, 0] == 0
    coarse, fine = (scores_of(decoder, steps=m)[:, from_input].sum(1) for m in (16, 32))
    assert (fine - whole).norm() < 0.6 * (coarse - whole).norm()
    assert (2 * fine - coarse - whole).norm() < 0.02 * whole.norm()  # The error of a one-sided sum is c/m.


def test_integrated_gradients_start_at_the_corrupted_prompt(decoder):
    close(scores_of(decoder, steps=1), -attribution(decoder, TWINS, IDS).scores)


def test_in_a_linear_network_a_score_is_the_effect_of_patching_its_edge():
    model = language_model("gpt2", activation_function="linear")
    model.transformer.ln_f = nn.Identity()
    for block in model.transformer.h:
        block.ln_1, block.ln_2 = nn.Identity(), nn.Identity()
        block.attn.c_attn.weight.data[:, :32] = 0  # so that attention is the same for any input
    decoder = Decoder(model, CPU)

    def linear(logits):
        return logits[:, -1, 3] - logits[:, -1, 8]

    exact = [linear(patched(decoder, [edge])) - linear(model(IDS).logits) for edge in range(46)]
    close(scores_of(decoder, metric=linear), torch.stack(exact, 1))
    assert (torch.stack(exact).abs() > 1e-3).any(1).sum() > 20


def test_the_saved_ablation_moves_each_edge_to_its_mean_along_its_destinations_gradient(model, decoder):
    signs, averages, edges = (
        torch.tensor([1.0, -1.0]).double(),
        Averages(decoder),
        some_edges(decoder.graph, 1),
    )
    averages.add(attribution(decoder, IDS, TWINS), signs)
    twin, names = reference(model, TWINS)[1], set(edge_names(decoder.graph, edges))
    nudges = {
        v: torch.zeros(16, dtype=torch.float64, requires_grad=True) for v in decoder.graph.destination_names
    }
    later = (torch.arange(5) > 0)[:, None]
    nudged = reference.__wrapped__(model, IDS, lambda u, v, z: z + nudges[v] * later * (u == "input"))[0]
    gradients = dict(
        zip(nudges, torch.autograd.grad(signs @ lean(nudged), list(nudges.values())), strict=True)
    )

    def carry(u, v, z):
        direction = gradients[v] / gradients[v].norm()
        along = ((twin[u][:, 1:].mean((0, 1)) - z) @ direction)[..., None]
        return z + 0.7 * along * direction * later * ((u, v) in names)

    other = torch.arange(10, 25).view(3, 5)
    with decoder.tapped(Pinning(decoder, averages.ablation(edges, "", 0.7))):
        close(decoder.module(other).logits, reference(model, other, carry)[0])


def test_selection():
    graph = Graph(2, 2)
    names = edge_names(graph)
    given = {
        ("input", "L0.head0.k"): 9.0,  # leads nowhere
        ("L1.head1", "logits"): -5.0,
        ("L0.mlp", "L1.head1.v"): 4.0,
        ("input", "L0.mlp"): -3.0,
        ("L1.mlp", "logits"): 2.0,  # comes from nowhere
        ("L0.head1", "L1.mlp"): 1.0,  # and so does this
    }
    scores, order = torch.tensor([given.get(name, 0) for name in names]), list(given)
    assert edge_names(graph, strongest(scores, 99)) == order
    assert edge_names(graph, greedy_circuit(graph, scores, 4)) == order[1:5]
    assert edge_names(graph, prune(graph, strongest(scores, 6))) == order[1:4]
    assert edge_names(graph, carriers(scores, 5)) == [order[1], order[3]]
    assert len(greedy_circuit(graph, scores, 99)) == 46
    assert jaccard(torch.tensor([1, 2, 3]), torch.tensor([2, 3, 4, 5])) == 0.4
