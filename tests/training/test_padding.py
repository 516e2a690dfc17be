"""Training pads as the model needs."""

import pandas as pd
import pytest
import torch
import transformers

import calibrant
from tests.tiny_models import PAD, VOCABULARY, tiny_tokenizer
from tests.training.samples import logits_of, rows

pytestmark = pytest.mark.usefixtures("no_figures")


def test_xlnet_pools_a_token_and_never_the_padding(tmp_path, monkeypatch):
    config = transformers.XLNetConfig(vocab_size=len(VOCABULARY), d_model=16, n_layer=1, n_head=2, d_inner=32)
    config.pad_token_id = PAD
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        transformers.XLNetModel(config).save_pretrained(tmp_path / "xlnet")
    tiny_tokenizer("roberta").save_pretrained(tmp_path / "xlnet")
    masks, forward = [], transformers.XLNetModel.forward

    def watched(self, *args, **kwargs):
        if (
            not torch.is_inference_mode_enabled()
        ):  # Encoding tries padding on the right, to see if it matters.
            masks.append(kwargs["attention_mask"])
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(transformers.XLNetModel, "forward", watched)
    data, teacher = {"train": rows(32), "val": rows(60, 1)}, tmp_path / "teacher"
    result = calibrant.finetune(tmp_path / "xlnet", **data, epochs=1, out=teacher)
    labels = torch.tensor(pd.factorize(data["val"].label, sort=True)[0])
    saved = torch.nn.functional.cross_entropy(logits_of(teacher, data["val"].text), labels)
    assert result.results["runs"][0]["kept"]["loss"] == pytest.approx(saved.item(), rel=1e-4)
    calibrant.distill(
        tmp_path / "xlnet",
        teacher=[teacher],
        unlabelled=rows(32, 2)[["text"]],
        val=data["val"],
        epochs=1,
        out=tmp_path / "student",
    )
    assert not all(mask.all() for mask in masks)
    assert all(mask[:, -1].all() for mask in masks)
