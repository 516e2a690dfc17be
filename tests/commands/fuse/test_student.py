"""What is saved follows the posterior, and gives no row away."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import calibrant
from calibrant.methods.fusion.classifier import Classifier
from calibrant.methods.fusion.exact import exact_posterior
from calibrant.methods.fusion.kernel import Kernel
from calibrant.methods.fusion.student import teach
from calibrant.sources.features.scaling import Scaling
from tests.commands.fuse.worlds import labelled, points


def taught(rows, kernel, common=True):
    posterior = exact_posterior(kernel, rows)
    return Classifier(posterior, 1.0), Classifier(teach(posterior, rows, torch.tensor([common]), 0), 1.0)


@pytest.mark.parametrize("length", [0.4, 1.0, 10.0])
def test_it_follows_the_posterior_near_the_rows_and_far_from_them(length):
    rows, new = labelled(60, 200), points(300, 9)
    rows = replace(rows, y=(rows.x.norm(dim=1, keepdim=True) > 0.6).double()) if length < 1 else rows
    teacher, student = taught(rows, Kernel(20 * length**2, length, 1.0, 1.5, 0.5, 1.0, 1.0))
    assert (teacher.predict(new).mean - student.predict(new).mean).abs().mean() < 0.02
    assert teacher.predict(new).mean.std() > 0.25
    torch.testing.assert_close(*(one.predict(new + 1000).epistemic for one in (teacher, student)))


def test_its_variance_does_not_dip_at_a_fitted_row():
    rows = labelled(100, 0, size=50)
    rows, new = replace(rows, x=rows.x / 5), points(400, 9, 50) / 5
    teacher, student = (
        roc_auc_score(np.arange(500) < 100, -one.posterior.latent(torch.cat([rows.x, new]))[1][:, 0])
        for one in taught(rows, Kernel(20.0, 1.0))
    )
    assert teacher > 0.9 and student < 0.6


def test_a_class_of_few_rows_and_a_column_of_few_values_point_at_no_row():
    rows = replace(labelled(40, 0, size=30), y=(torch.arange(40) == 0).double()[:, None])
    teacher, student = taught(rows, Kernel(20.0, 2.0, 4.0), common=False)
    assert teacher.predict(rows.x).mean.argmax() == 0 and student.predict(rows.x).mean.std() < 1e-9
    scaling = Scaling.of(torch.cat([rows.x, rows.y * 123], 1), 0)
    assert scaling.centre[-1] == 0 and scaling.scale[-1].isinf()


def test_no_saved_vector_is_near_a_fitted_row(tmp_path):
    x = np.random.default_rng(0).normal(size=(600, 37))
    y = (x[:, :3].sum(1) > 0).astype(int)
    y[0] = 2
    result = calibrant.fuse(
        gold=(x[:40], y[:40]), cheap=(x[40:120], y[40:120]), test=(x[-20:], y[-20:]), labels=["0", "1", "2"]
    )
    assert any("fewer than 5 items to learn '2'" in warning for warning in result.warnings)
    result.best.save(tmp_path / "saved")
    tensors = load_file(next((tmp_path / "saved").glob("*.safetensors"))).values()
    sides = [side.double() for one in tensors if one.ndim == 2 for side in (one, one.T)]
    vectors = torch.cat([side[:, :37] for side in sides if side.shape[1] in (37, 38)])
    scaled = Scaling.of(torch.from_numpy(x[:120]), 0)(torch.from_numpy(x))
    nearness = torch.cosine_similarity(scaled[:, None], vectors, dim=2).abs().amax(1)
    assert roc_auc_score(np.arange(600) < 120, nearness) < 0.6 and nearness.max() < 0.8
    for numbers in (one.double().flatten() for one in tensors if one.ndim == 1):
        assert (numbers[:, None] - scaled[:120].norm(dim=1)).abs().min() > 1e-9
