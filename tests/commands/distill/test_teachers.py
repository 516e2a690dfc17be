import numpy as np
import pytest
import torch

import calibrant
from calibrant.commands.distill import scoring as distill_scoring
from calibrant.commands.distill.costs import teacher_efforts
from calibrant.commands.distill.scoring import Calibration, TeacherScorer
from calibrant.commands.distill.teachers import agree_on_task, open_teachers, with_draws
from calibrant.core.encoded import no_progress
from calibrant.core.likelihood import Bernoulli, Categorical
from calibrant.core.options import Reopening
from calibrant.data import Columns, read_table
from calibrant.models import TextInputs
from calibrant.models.internals.anatomy import Anatomy
from calibrant.models.running.processes import ALONE
from tests.tiny_models import tiny_classifier, tiny_module, tiny_tokenizer
from tests.training.samples import logits_of, rows

LABELS = ("ant", "bee", "cow")
TEXTS = rows(12, 5).text.tolist()


def opened(given, kind="multiclass", draws=None, names=None):
    teachers = open_teachers(given, Reopening(), None)
    task, teachers, warnings = agree_on_task(
        teachers, Columns(), read_table(rows(20, 1, kind), "val"), names, None
    )
    return task, teachers if draws is None else with_draws(teachers, draws, 0), warnings


def scored(*given, **options):
    task, teachers, warnings = opened(*given, **options)
    return TeacherScorer(task, teachers, ALONE, no_progress).score("rows", TextInputs(TEXTS)), warnings


def efforts(*given, **options):
    return teacher_efforts(opened(*given, **options)[1], TextInputs(TEXTS), torch.device("cpu"))


def reordered(folder, labels, order, problem_type=None):
    """The model that `tiny_classifier` makes, with its outputs in another order and in capitals."""
    module = tiny_module(labels=labels, problem_type=problem_type)
    for part in (module.classifier.weight, module.classifier.bias):
        part.data = part.data[list(order)]
    module.config.id2label = {place: labels[index].upper() for place, index in enumerate(order)}
    module.config.label2id = {label: place for place, label in module.config.id2label.items()}
    module.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "order"), [("multiclass", (1, 2, 0)), ("multilabel", (2, 0, 1)), ("binary", (1, 0))]
)
def test_labels_are_matched_by_name(kind, order, tmp_path):
    labels, problem = LABELS[: len(order)], "multi_label_classification" if kind == "multilabel" else None
    first = tiny_classifier(tmp_path / "first", labels=labels, problem_type=problem)
    found, warnings = scored([first, reordered(tmp_path / "second", labels, order, problem)], kind)
    own = logits_of(first, TEXTS)
    for logits in found.unbind(1):
        torch.testing.assert_close(logits, own[:, 1:] - own[:, :1] if kind == "binary" else own)
    assert not warnings


def test_a_lone_output_is_the_label_that_it_is_named_for(tmp_path):
    pair = tiny_classifier(tmp_path / "pair", labels=LABELS[:2])
    ant, bee = (tiny_classifier(tmp_path / name, labels=[name]) for name in LABELS[:2])
    logits = scored([pair, ant, bee], "binary")[0]
    torch.testing.assert_close(logits[:, 1:, 0], logits_of(bee, TEXTS) * torch.tensor([-1, 1]))


def test_unnamed_outputs_are_taken_in_order_with_a_warning(tmp_path):
    teachers = [
        tiny_classifier(tmp_path / "plain", labels=3),
        tiny_classifier(tmp_path / "named", labels=LABELS),
    ]
    found, (warning,) = scored(teachers)
    torch.testing.assert_close(found[:, 0], found[:, 1])
    assert "plain does not name its outputs" in warning
    assert not scored(teachers, names=LABELS)[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labels": ("ant", "bee", "dog")}, "has the labels 'dog', .* has 'cow', "),
        ({"labels": 4}, "Give teachers with the same labels"),
        ({"labels": LABELS, "problem_type": "multi_label_classification"}, "is for a multilabel task"),
        ({"family": "vit", "labels": LABELS}, "does not read text"),
    ],
)
def test_a_teacher_of_another_task_is_refused(settings, message, tmp_path):
    teachers = [
        tiny_classifier(tmp_path / "good", labels=LABELS),
        tiny_classifier(tmp_path / "bad", **settings),
    ]
    with pytest.raises(calibrant.InputError, match=message):
        scored(teachers)


def test_an_ensembles_members_are_teachers_however_the_rows_are_cut_up(ensemble, monkeypatch):
    monkeypatch.setattr(distill_scoring, "_ROWS_AT_ONCE", 5)
    folder = ensemble()
    found, _ = scored([folder])
    members = [folder, folder / "members/2", folder / "members/3"]
    torch.testing.assert_close(found, torch.stack([logits_of(m, TEXTS) for m in members], 1))
    together, *each = efforts([folder])
    assert together == pytest.approx((sum(effort.seconds for effort in each), 3))


def test_a_saved_predictor_teaches_its_own_probabilities_and_is_run_once(tmp_path, monkeypatch):
    model = tiny_classifier(tmp_path / "model", labels=LABELS)
    predictor = calibrant.fit(model, calibrant.MCDropoutFull(draws=4), val=rows(12), detector="none")
    predictor.save(tmp_path / "run" / "predictor")
    found, _ = scored([tmp_path / "run"])
    probs = predictor.predict(TEXTS)[[f"p_{label}" for label in LABELS]]
    np.testing.assert_allclose(found[:, 0].softmax(1), probs, atol=1e-6)

    drawn, _ = scored([tmp_path / "run"], draws=2)
    assert efforts([tmp_path / "run"], draws=2)[0].passes == 2 and not torch.allclose(*drawn.unbind(1))
    with pytest.raises(calibrant.InputError, match="holds only 4"):
        scored([tmp_path / "run"], draws=5)
    monkeypatch.setattr(Anatomy, "noisy_logits", None)
    assert torch.equal(scored([tmp_path / "run" / "predictor"])[0], found)


def test_draws_from_a_laplace_posterior_have_its_mean_and_variance(tmp_path):
    model, count = tiny_classifier(tmp_path / "model", labels=LABELS), 2000
    service = calibrant.fit(model, "laplace", val=rows(30), detector="none")
    found, _ = scored([service, model], draws=count)
    encoded = service.source.network.encode(TextInputs(TEXTS)).encoded
    mean, variance = service.package.predictor.outputs(encoded, None).float()
    draws = found[:, :count]
    assert ((draws.mean(1) - mean).abs() < 4.5 * (variance / count).sqrt() * 2).all()
    ratio = (draws - draws.mean(2, keepdim=True)).var(1) / variance
    assert (ratio - 1).abs().max() < 4.5 * (2 / count) ** 0.5
    together, *each = efforts([service, model], draws=count)
    assert together.passes == 2 and len(each) == count + 1
    with pytest.raises(calibrant.InputError, match="--draws needs a teacher that is a saved posterior"):
        scored([model], draws=3)


@pytest.mark.parametrize("likelihood", [Categorical(), Bernoulli()])
def test_calibration_puts_teachers_on_one_scale(likelihood):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(400, 4, generator=generator)
    probs = likelihood.link(logits)
    targets = (
        probs.multinomial(1, generator=generator)[:, 0]
        if likelihood.coupled
        else probs.bernoulli(generator=generator)
    )
    teachers = torch.stack([logits / 20, logits, 30 * logits + 9 * likelihood.coupled], 1)
    scores = Calibration(likelihood, teachers, targets).rescale(teachers)
    torch.testing.assert_close(scores, scores[:, 1:2].expand_as(scores), atol=1e-3, rtol=0)
    assert (likelihood.link(scores[:, 0]) - probs).abs().max() < 0.05
    assert (scores.mean(2).abs().max() < 1e-5) == likelihood.coupled
