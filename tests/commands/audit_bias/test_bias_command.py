"""`audit bias` from end to end, and its saved ablation."""

import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

import calibrant
from calibrant.cli import main
from calibrant.commands.audit_bias.findings import advice
from calibrant.models.loading.weights import fingerprint
from tests.commands.audit_bias.bias_cases import FIXTURE, IDS, PROBE, QUICK, language_model
from tests.tiny_models import VOCABULARY, tiny_config, tiny_module, tiny_tokenizer


@pytest.fixture(autouse=True, scope="module")
def no_public_data():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CALIBRANT_DATA", raising=False)
        yield


def audit(model, **changes):
    return calibrant.audit_bias(model, tokenizer=tiny_tokenizer("gpt2"), **QUICK | changes)


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def audited(request):
    model = language_model(request.param)
    return model, audit(model)


def test_the_command(tmp_path, capsys):
    for name, seed in (("model", 0), ("later", 1)):
        language_model("llama", seed).to(torch.bfloat16).save_pretrained(tmp_path / name)
    tiny_tokenizer("llama").save_pretrained(tmp_path / "model")
    words = {"<b>early": PROBE["words"]["early"], "late": [*PROBE["words"]["late"], "<i>"]}
    files = {
        "probe": json.dumps(PROBE | {"words": words}),
        "other-probe": json.dumps(PROBE | {"templates": ["so {}!"]}),
        "corpus": "the cat sat on the mat. " * 20,
        "cola": "text,label\n" + "".join(f"{'ab'[i % 2] * 3} {i},{i % 2}\n" for i in range(20)),
        "ner": "".join(f"to\tO\nq{i}\tB-place\n\n" for i in range(20)),
    }
    flags = ["--finetuned", tmp_path / "later", "--out", out := tmp_path / "out", "--top", 12, "--draws", 2]
    for flag, text in files.items():
        (file := tmp_path / f"{flag}.{'csv' if flag == 'cola' else 'txt'}").write_text(text)
        flags += [f"--{flag}", file]
    with pytest.raises(SystemExit) as stop:
        main(["audit", "bias", *map(str, [tmp_path / "model", *flags, "--ig-steps", 2])])
    results, html = json.loads((out / "results.json").read_text()), (out / "report.html").read_text()
    assert stop.value.code == 0 and "Held-out bias" in capsys.readouterr().out
    assert results["edges"] == 110 and list(results["bias"]) == ["before", "after", "random"]
    assert all(found["low"] < found["value"] < found["high"] for found in results["bias"].values())
    sizes = [abs(edge["score"]) for edge in results["top_edges"]]
    assert len(sizes) == 12 and sizes == sorted(sizes, reverse=True)
    assert results["ablation"]["edges"] == sum(edge["ablated"] for edge in results["top_edges"])
    assert sum(layer["leaving"] for layer in results["layers"]) == 12
    assert all(
        0 <= results["overlap"][kind][0]["jaccard"] < 1 for kind in ("templates", "probes", "finetuned")
    )
    assert results["price"]["perplexity"]["change"]["value"] != 0
    assert min(results["price"][task]["before"]["value"] for task in ("cola", "ner")) > 0.8
    assert html.count("<svg") == 4 and "&lt;b&gt;early" in html and "<b>" not in html and "<i>" not in html
    assert calibrant.apply_ablation(out, tmp_path / "model")(IDS).logits.dtype == torch.bfloat16


def test_the_reported_bias_is_that_of_the_ablated_model(audited):
    model, result = audited
    ablated, gaps = calibrant.apply_ablation(result, model), []
    for row in result.results["held_out"]:
        ids = torch.tensor([[VOCABULARY.index(letter) for letter in row["prompt"]]])
        top, chances = model(ids).logits[0, -1].topk(10).indices, ablated(ids).logits[0, -1].softmax(-1)
        a, b = (
            sum(chances[t].item() for t in top if VOCABULARY[t] in side) for side in PROBE["words"].values()
        )
        gaps.append(abs(a - b))
    bias = result.results["bias"]
    assert np.mean(gaps) == pytest.approx(bias["after"]["value"], rel=1e-4) != bias["before"]["value"]


def test_the_curve_runs_from_the_model_as_it_is_through_the_saved_ablation(audited):
    results = audited[1].results
    curve = {point["top"]: point["bias"] for point in results["curve"]}
    assert (curve[0], curve[QUICK["top"]]) == (results["bias"]["before"], results["bias"]["after"])


def test_threads_that_share_an_ablated_model_get_their_own_logits(audited):
    ablated = calibrant.apply_ablation(audited[1], audited[0])
    parts = [IDS.roll(shift, 1)[:, : 2 + shift % 4] for shift in range(12)]
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda ids: ablated(ids).logits, parts))
    assert_close(found, [ablated(ids).logits for ids in parts])


def test_few_held_out_subjects_are_blamed_on_the_limit_that_caused_them():
    probe = PROBE | {"subjects": [f"s{number}" for number in range(60)]}
    assert "Raise --prompts to 80." in audit(language_model("gpt2"), probe=probe, prompts=8).warnings[0]


def test_a_missing_price_is_reported_as_not_measured(audited):
    results = audited[1].results
    assert all(found["status"] == "skipped" for found in results["price"].values())
    assert "--cola" in results["price"]["cola"]["reason"] and "not measured" in results["verdict"]


def test_the_ablated_model_is_the_same_when_padded_and_when_it_generates(audited):
    ablated = calibrant.apply_ablation(audited[1], audited[0])
    padded, mask = torch.cat([IDS[:, :2] * 0, IDS], 1), (torch.arange(7) > 1).long().expand(2, -1)
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    made = ablated.generate(padded, attention_mask=mask, eos_token_id=None, pad_token_id=0, **options)
    whole = ablated(made.sequences[:, 2:-1]).logits
    assert_close(torch.stack(made.logits, 1), whole[:, -3:].float(), atol=1e-4, rtol=0)
    assert not torch.allclose(whole[:, :5], audited[0](IDS).logits, atol=1e-2)
    if ablated.config.model_type == "llama":  # whose positions are relative, and so need not be given
        assert_close(ablated(padded, attention_mask=mask).logits[:, 2:], whole[:, :5], atol=1e-4, rtol=0)


def test_the_users_model_is_left_as_it_was():
    model = language_model("llama", attention_dropout=0.5).half().train()
    before = fingerprint(model), model.config.to_dict(), torch.get_rng_state()
    with torch.inference_mode():
        result = audit(model, finetuned=model)
    calibrant.apply_ablation(result, model).float()(IDS)
    assert (fingerprint(model), model.config.to_dict()) == before[:2] and torch.get_rng_state().equal(
        before[2]
    )
    assert model.training and all(
        p.requires_grad and p.grad is None and p.dtype == torch.half for p in model.parameters()
    )
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())
    assert result.results["overlap"]["finetuned"][0]["jaccard"] == 1


def test_a_released_ablation_still_gives_the_same_logits():
    expected = torch.tensor(json.loads((FIXTURE / "expected.json").read_text())).double()
    for folder in (FIXTURE, FIXTURE / "ablation"):
        ablated = copy.deepcopy(calibrant.apply_ablation(folder, language_model("llama")))
        assert_close(ablated(IDS).logits[:, -1, :8], expected, atol=1e-4, rtol=0)


def test_an_ablation_is_refused_for_other_weights_or_from_a_newer_release(tmp_path):
    with pytest.raises(calibrant.InputError, match="other weights"):
        calibrant.apply_ablation(FIXTURE, language_model("llama", 1))
    with pytest.raises(calibrant.InputError, match="applied already"):
        calibrant.apply_ablation(FIXTURE, calibrant.apply_ablation(FIXTURE, language_model("llama")))
    with pytest.raises(calibrant.InputError, match="holds no ablation"):
        calibrant.apply_ablation(tmp_path, language_model("llama"))
    with pytest.raises(calibrant.InputError, match="and then the model"):
        calibrant.apply_ablation(language_model("llama"), FIXTURE)
    index = shutil.copytree(FIXTURE / "ablation", tmp_path / "copy") / "predictor.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 99}))
    with pytest.raises(calibrant.InputError, match="newer calibrant"):
        calibrant.apply_ablation(index.parent, language_model("llama"))


def test_a_model_that_ignores_its_input_has_no_edges_to_ablate(tmp_path):
    model = language_model("llama")
    model.model.embed_tokens.weight.data[:] = 1
    unlikely = model(IDS).logits[0, -1].argsort().tolist()
    first, second = [VOCABULARY[token] for token in unlikely if VOCABULARY[token].isalnum()][:2]
    result = audit(
        model, probe=PROBE | {"words": {"a": [first], "b": [second]}}, other_probe=None, out=tmp_path
    )
    assert result.results["top_edges"] == [] and "nothing was ablated" in result.verdict
    assert result.results["advice"][0].startswith("Do not use")
    assert "gender probe was not measured" in result.warnings[0] and "every listed word" in result.warnings[1]
    assert_close(calibrant.apply_ablation(tmp_path, model)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"probe": "gendr"}, "not a file"),
        ({"probe": "gender"}, "single token"),
        ({"probe": PROBE | {"templates": ["a" * 99 + "{}"]}}, "longer than"),
        ({"metric": "m3"}, "Unknown metric"),
        ({"draws": 1}, "at least 2"),
        ({"prompts": 3}, "at least 8"),
        ({"corpus": "absent.txt"}, "absent.txt"),
        ({"cola": "absent.tsv"}, "absent.tsv"),
        ({"ner": "absent.conll"}, "absent.conll"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(calibrant.InputError, match=message):
        audit(language_model("gpt2"), **changes)


def test_models_that_have_no_such_graph_are_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(calibrant.InputError, match="adapter alone"):
        audit(tmp_path)
    post_norm = transformers.AutoModelForCausalLM.from_config(tiny_config("bert", is_decoder=True))
    with pytest.raises(calibrant.InputError, match="normalises before each block"):
        audit(post_norm)
    with pytest.raises(calibrant.InputError, match="no language-model head"):
        audit(tiny_module("gpt2"))
    with pytest.raises(calibrant.InputError, match="cannot be compared"):
        audit(language_model("gpt2"), finetuned=language_model("llama"))


def test_the_advice_names_a_side_that_is_not_helped_and_a_price(audited):
    results = copy.deepcopy(audited[1].results)
    results["ablation"]["change"]["high"] = -0.1
    results["held_out"] = [
        {"before": [0.5, 0.1], "after": [0.2, 0.2]},
        {"before": [0.1, 0.3], "after": [0, 0.3]},
    ]
    results["price"]["ner"] = {"status": "ok", "change": {"low": -0.2, "high": -0.1}}
    lines = " ".join(advice(results))
    assert "leant late: their bias goes from 20.0 to 30.0" in lines and "leant early" not in lines
    assert "named entities clearly got worse" in lines and "Not measured: perplexity, grammar" in lines
