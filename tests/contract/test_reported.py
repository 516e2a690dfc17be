"""What is reported is what ships: `predict` on the test file gives the report's figures."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

import calibrant
from tests.commands.answer.conftest import folder, labelled  # noqa: F401
from tests.commands.distill.conftest import backbone, distill, ensemble  # noqa: F401
from tests.commands.fuse.worlds import table
from tests.sources.choice.questions import questions
from tests.tiny_models import tiny_classifier, tiny_language_model
from tests.training.samples import rows


def figures(result, predicted, truth):
    """Computed from the columns alone, with none of calibrant's metrics."""
    task, labels = result.results["task"], result.results["labels"]
    if task == "regression":
        nll = -norm.logpdf(truth, predicted["prediction"], predicted["std"]).mean()
        return None, {"nll": nll, "rmse": np.sqrt(np.mean((truth - predicted["prediction"]) ** 2))}
    probs = predicted[[f"p_{label}" for label in labels]].to_numpy()
    if task == "multilabel":
        truth, answers = map(
            MultiLabelBinarizer(classes=labels).fit_transform, (truth, predicted["prediction"])
        )
        right, likelihood = (truth == answers).all(1), np.where(truth, probs, 1 - probs)
    else:
        truth, answers = np.array(truth), predicted["prediction"].to_numpy()
        right, likelihood = truth == answers, probs[range(len(truth)), [labels.index(one) for one in truth]]
    found = {"nll": -np.log(likelihood).mean(), "accuracy": right.mean()}
    return right, found | {
        f"{mean}_f1": f1_score(truth, answers, average=mean) for mean in ("micro", "macro")
    }


def check(result, out, test, truth):
    result.best.save(out / "saved")
    predicted = calibrant.predict(out / "saved", test)
    right, found = figures(result, predicted, truth)
    reported = result.results["methods"][result.selected]["metrics"]["test"]
    assert found == pytest.approx({key: reported[key]["value"] for key in found}, abs=1e-5)
    check_rules(result.results, predicted, right)
    return predicted


def check_rules(results, predicted, right):
    if rule := results.get("abstention"):
        answered = ~predicted["abstain"].to_numpy()
        assert rule["answered"] == pytest.approx(answered.mean())
        assert rule["accuracy"] == (pytest.approx(right[answered].mean()) if answered.any() else None)
    if rule := results.get("sets"):
        sizes = predicted["set"].map(len) if "set" in predicted else predicted["high"] - predicted["low"]
        assert rule["mean_size"] == pytest.approx(sizes.mean(), abs=1e-5)
    if rule := results.get("detector"):
        assert rule["flagged"] == pytest.approx(predicted["ood"].mean())


def drawn(count, seed, kind="multiclass", width=6, shift=0.0, scale=1.0):
    """Logits `scale` times the true ones, and labels as their names."""
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(count, width, generator=generator).double() + shift
    if kind == "multilabel":
        return logits * scale, logits.sigmoid().bernoulli(generator=generator)
    return logits * scale, logits.softmax(1).multinomial(1, generator=generator)[:, 0]


def truth_of(test, task):
    return test["label"].str.split(",") if task == "multilabel" else test["label"]


def names_of(targets):
    return [[str(i) for i in row.nonzero()[:, 0].tolist()] for row in targets]


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel", "regression", "multiple-choice"])
def test_compare(task, tmp_path):
    if task == "multiple-choice":
        model, val, test = tiny_language_model(tmp_path / "model"), questions(90, 0), questions(40, 1)
        truth = ["ABCD"[index] for index in test["answer"]]
    else:
        val, test = rows(240, 0, task), rows(80, 1, task)
        labels = {"regression": 1, "binary": ["ant", "bee"]}.get(task, ["ant", "bee", "cow"])
        truth = truth_of(test, task)
        model = tiny_classifier(tmp_path / "model", labels=labels)
    rules = {"set_coverage": 0.8} | ({} if task == "regression" else {"min_accuracy": 0.5})
    result = calibrant.compare(
        model, val=val, test=test, task=task, select="stack", methods=["stack"], **rules
    )
    check(result, tmp_path, test, truth)


@pytest.mark.parametrize(("count", "rule"), [(100, "auto"), (4000, "auto"), (100, "f1"), (300, "frequency")])
def test_multilabel_figures_are_those_of_the_saved_thresholds(count, rule, tmp_path):
    val, test = (drawn(n, seed, "multilabel", 12, -6.0, 0.5) for seed, n in enumerate((count, 2000)))
    if count == 4000:  # A model that names too few labels, which no temperature mends.
        val, test = ((logits - 1, labels) for logits, labels in (val, test))
    result = calibrant.compare(scores="logits", val=val, test=test, thresholds=rule, methods="temperature")
    predicted = check(result, tmp_path, test[0], names_of(test[1]))
    entry, own = result.results["methods"][result.selected], names_of(test[0] > 0)
    assert entry["changed"]["test"] == sum(a != b for a, b in zip(predicted["prediction"], own, strict=True))
    assert ("thresholds" in result.results) == (rule != "auto" or count == 4000)
    if rule == "auto":
        assert entry["versus_map"]["test"]["accuracy"]["value"] > -0.015
    else:
        assert result.verdict.startswith("On test the predictor is worse than the model as it is: accuracy")
        assert result.results["thresholds"]["untuned"]["accuracy"]["value"] == pytest.approx(
            ((test[0] > 0) == test[1].bool()).all(1).double().mean().item()
        )
    again = calibrant.evaluate(result.best, test).results["methods"][result.selected]["metrics"]["test"]
    assert again["accuracy"]["value"] == entry["metrics"]["test"]["accuracy"]["value"]


@pytest.mark.parametrize("kind", ["multiclass", "multilabel"])
def test_distill(kind, distill, ensemble, tmp_path):  # noqa: F811
    test = rows(50, 2, kind)
    check(distill(ensemble(kind), kind, test=test), tmp_path, test, truth_of(test, kind))


def test_fuse(tmp_path):
    test = table(60, 2)
    result = calibrant.fuse(gold=table(24, 0), cheap=table(50, 1, 0.15), test=test)
    check(result, tmp_path, test, test["label"])


def test_answer(folder, labelled, tmp_path):  # noqa: F811
    test = pd.DataFrame(labelled[200:])
    result = calibrant.answer(folder, val=labelled[:200], test=test, min_accuracy=0.7)
    result.best.save(tmp_path)
    predicted = calibrant.predict(tmp_path, test)
    right = (predicted["prediction"] == test["answers"].str[0]).to_numpy()
    reported = result.results["methods"][result.selected]["metrics"]["test"]
    assert right.mean() == pytest.approx(result.results["splits"]["test"]["accuracy"]["value"])
    assert np.mean((predicted["confidence"] - right) ** 2) == pytest.approx(
        reported["brier"]["value"], abs=1e-4
    )
    check_rules(result.results, predicted, right)


def test_the_verdict_leads_with_a_failed_target(folder, labelled):  # noqa: F811
    result = calibrant.compare(scores="logits", val=drawn(300, 0), min_accuracy=0.999)
    failed = "The target of 99.9% accuracy could not be certified, so every row abstains."
    assert result.verdict.startswith(failed) and "safe" not in result.verdict
    assert calibrant.evaluate(result.best, drawn(50, 1)).verdict.startswith(failed)
    assert calibrant.answer(folder, val=labelled, min_accuracy=0.999).verdict.startswith(failed)
    sets = calibrant.compare(scores="logits", val=drawn(300, 0), set_coverage=0.999)
    assert sets.verdict.startswith("The target of 99.9% coverage could not be certified")


def test_the_verdict_leads_with_a_promise_missed_on_test():
    rules = {"min_accuracy": 0.85, "set_coverage": 0.9}
    logits, labels = drawn(2000, 1)
    labels[::4] = 0
    result = calibrant.compare(scores="logits", val=drawn(3000, 0), test=(logits, labels), **rules)
    assert result.verdict.startswith("The target of 85% accuracy is missed on test")
    assert "The target of 90% coverage is missed on test" in result.verdict


def test_the_verdict_leads_with_a_loss_on_test():
    result = calibrant.compare(scores="logits", val=drawn(900, 0, scale=4), test=drawn(900, 1))
    assert result.verdict.startswith("On test the predictor is worse than the model as it is: NLL goes from")


@pytest.mark.parametrize(("present", "scale"), [(1, 1.0), (3, 3.0), (7, 1.0), (9, 1.0)])
def test_classes_that_val_lacks_are_not_ruled_out(present, scale, tmp_path):
    (logits, labels), test = (drawn(2000, seed, width=10, scale=scale) for seed in (0, 1))
    val = logits[labels < present], labels[labels < present]
    result = calibrant.compare(scores="logits", val=val, test=test, methods="temperature,vector,dirichlet")
    for name in result.predictors:
        assert result.results["methods"][name]["versus_map"]["test"]["nll"]["value"] < 0.02, name
    assert result.results["methods"]["temperature"]["changed"]["test"] == 0
    check(result, tmp_path, test[0], [str(label) for label in test[1].tolist()])


def test_labels_that_val_lacks_keep_the_models_probability():
    logits, labels = drawn(600, 0, "multilabel", 4, -2.0)
    kept = labels[:, 0] == 0
    predictor = calibrant.fit(None, "platt", scores="logits", val=(logits[kept], labels[kept]))
    np.testing.assert_allclose(predictor.predict(logits)["p_0"], logits[:, 0].sigmoid(), atol=1e-6)


def test_a_val_split_with_no_mistakes_does_not_make_the_model_surer():
    logits, labels = drawn(600, 0)
    easy = (logits.argmax(1) == labels) & (logits.softmax(1).amax(1) > 0.97)
    assert (
        calibrant.compare(scores="logits", val=(logits[easy], labels[easy]), test=drawn(600, 1)).selected
        == "map"
    )
