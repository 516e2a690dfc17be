import base64
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

import calibrant
from calibrant import InputError
from calibrant.sources.pictures.decoding import Picture
from tests.sources.pictures.case import LABELS, images, network, processor, saved, written

SAVED = Path(__file__).parent / "saved"
KINDS = {"classifier": transformers.ViTForImageClassification, "embedder": transformers.ViTModel}
PLAIN = {"detector": "none"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    rows = written(folder / "val", 30, 0)
    return folder, rows, calibrant.fit(saved(folder / "model"), "map", val=folder / "val", **PLAIN)


def own_probabilities(model, prepare, pictures):
    with torch.no_grad():
        return torch.cat([model(**prepare(one, return_tensors="pt")).logits for one in pictures]).softmax(1)


def probabilities(frame):
    return frame[[f"p_{label}" for label in LABELS]].to_numpy()


def test_a_folder_gets_the_probabilities_of_the_model_and_its_processor(job):
    folder, rows, predictor = job
    found = predictor.predict(folder / "val")
    assert sorted(found["path"]) == sorted(rows["path"])
    expected = own_probabilities(network(), processor(), [pictured(path) for path in found["path"]])
    np.testing.assert_allclose(probabilities(found), expected, atol=1e-5)


def pictured(path):
    return Image.open(io.BytesIO(Path(path).read_bytes()))


def test_every_form_of_input_agrees(job, tmp_path):
    folder, rows, predictor = job
    paths = sorted(rows["path"][rows["label"] == "red"])
    pd.DataFrame({"photo": [Path(path).relative_to(folder) for path in paths]}).to_csv(folder / "t.csv")
    pixels = processor()(list(map(pictured, paths)), return_tensors="pt")["pixel_values"]
    stored = [{"bytes": Path(path).read_bytes(), "path": None} for path in paths]
    pd.DataFrame({"image": stored}).to_parquet(tmp_path / "t.parquet")
    expected = probabilities(predictor.predict(paths))
    forms = [folder / "t.csv", tmp_path / "t.parquet", str(folder / "val/red/*.png"), pixels]
    for data in (*forms, list(map(Path, paths)), list(map(pictured, paths))):
        np.testing.assert_allclose(probabilities(predictor.predict(data)), expected, atol=1e-5)


@pytest.mark.parametrize("header", ["", "foto,Klasse\n"])
def test_a_table_with_any_header_or_none_loses_no_row(job, header):
    folder, rows, predictor = job
    lines = [f"{Path(path).relative_to(folder)},{label}\n" for path, label in rows.to_numpy()]
    (folder / "own.csv").write_text(header + "".join(lines))
    assert len(predictor.predict(folder / "own.csv")) == len(rows)
    assert len(predictor.source.open_rows(folder / "own.csv", "val", "required")) == len(rows)


def decoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return np.asarray(Picture(file.getvalue(), "", "").decode())


def test_a_picture_is_read_as_a_viewer_shows_it():
    image = images(1, 0)[0][0]
    (exif := Image.Exif())[274] = 6  # The camera was turned: show it a quarter turn clockwise.
    np.testing.assert_array_equal(decoded(image, exif=exif), np.rot90(image, -1))
    grey = np.asarray(image.convert("L"))
    np.testing.assert_array_equal(
        decoded(Image.fromarray(grey.astype(np.uint16) * 257)), np.dstack([grey] * 3)
    )
    assert decoded(Image.new("RGBA", (2, 2), (0, 0, 0, 0))).min() == 255
    assert decoded(Image.new("P", (2, 2)), "GIF", transparency=0).min() == 255
    assert decoded(Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "TIFF")[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("keep", [0, 200])
def test_a_file_that_is_no_picture_is_named_before_the_model_runs(job, tmp_path, monkeypatch, keep):
    val = shutil.copytree(job[0] / "val", tmp_path / "val")
    (val / "red" / "zz.png").write_bytes((val / "red" / "000.png").read_bytes()[:keep] or b"<html>")
    monkeypatch.setattr("calibrant.models.Model.encode", None)
    with pytest.raises(InputError, match=r"red/zz\.png"):
        calibrant.fit(job[0] / "model", "map", val=val)
    with pytest.raises(InputError, match=r"red/zz\.png"):
        job[2].predict(val)


def test_faults_in_a_folder_or_a_table_are_named(job, tmp_path):
    val = shutil.copytree(job[0] / "val", tmp_path / "val")
    for name in (".DS_Store", "red/Thumbs.db", "red/notes.txt"):
        (val / name).write_text("x")
    assert any("1 file, 'red/notes.txt'" in text for text in calibrant.evaluate(job[2], val).warnings)
    shutil.copy(val / "red" / "000.png", val)
    with pytest.raises(InputError, match=r"000\.png is in no class's folder"):
        calibrant.evaluate(job[2], val)
    (tmp_path / "t.csv").write_text("path,label\nval/000.png,red\ngone.png,red\n")
    with pytest.raises(InputError, match=r"t\.csv, line 3: .*gone\.png is not a file"):
        job[2].predict(tmp_path / "t.csv")


def test_copies_and_the_cache_go_by_content_and_mistakes_are_shown(job, tmp_path):
    folder, rows, _ = job
    test = shutil.copytree(folder / "val", tmp_path / "test")
    for path in list(test.rglob("*.png")):
        pictured(path).save(path.with_suffix(".bmp"))
        path.unlink()

    def run():
        return calibrant.compare(folder / "model", val=folder / "val", test=test, methods="map", **PLAIN)

    run()
    again = run()
    assert again.results["encoded_rows"] == 0
    assert any(f"{len(rows)} " in text and "test" in text and "val" in text for text in again.warnings)
    Image.new("RGB", (5, 5)).save(test / "red" / "000.bmp")
    result = run()
    assert result.results["encoded_rows"] == len(rows)
    result.save(tmp_path / "run")
    shown = re.findall(r'src="data:image/jpeg;base64,(.*?)"', (tmp_path / "run" / "report.html").read_text())
    assert len(shown) == len(result.results["mistakes"]) > 0
    for data, mistake in zip(shown, result.results["mistakes"], strict=True):
        thumbnail, own = Image.open(io.BytesIO(base64.b64decode(data))), pictured(mistake["text"])
        np.testing.assert_allclose(np.mean(thumbnail, (0, 1)), np.mean(own, (0, 1)), atol=3)


def test_imagenet_s_repeated_names_and_synonyms_are_told_apart():
    model = network(labels=("crane", "tabby, tabby cat", "crane"))
    val = images(6, 0)[0], ["crane_0", "Tabby_cat", "crane 2"] * 2
    predictor = calibrant.fit(model, "map", val=val, tokenizer=processor(), **PLAIN)
    assert predictor.labels == ["crane 0", "tabby, tabby cat", "crane 2"]


def test_a_model_of_one_channel_and_any_shape():
    config = transformers.ResNetConfig(
        num_channels=1, embedding_size=4, hidden_sizes=[4], depths=[1], id2label=dict(enumerate(LABELS))
    )
    model = transformers.ResNetForImageClassification(config).eval()
    prepare = processor(do_resize=False, image_mean=0.5, image_std=0.5)
    pictures, labels = images(6, 0)
    pictures[1] = pictures[1].resize((20, 9))
    found = calibrant.fit(model, "map", val=(pictures, labels), tokenizer=prepare, **PLAIN).predict(pictures)
    expected = own_probabilities(model, prepare, [one.convert("L") for one in pictures])
    np.testing.assert_allclose(probabilities(found), expected, atol=1e-5)


def test_tensors_need_no_processor():
    predictor = calibrant.fit(network(), "map", val=(torch.randn(9, 3, 8, 8), torch.arange(9) % 3), **PLAIN)
    assert predictor.source.tag == "classifier-source"
    with pytest.raises(InputError, match="tokenizer="):
        calibrant.fit(network(), "map", val=images(6, 0))


def fit(kind):
    return calibrant.fit(
        network(KINDS[kind]), "temperature", val=images(90, 0), tokenizer=processor(), **PLAIN
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_predictor_still_predicts_the_same(kind):
    pictures, labels = images(30, 1)
    found = calibrant.load(SAVED / kind, model=network(KINDS[kind])).predict(pictures)
    np.testing.assert_allclose(probabilities(found)[:5], np.loadtxt(SAVED / kind / "expected.txt"), atol=1e-4)
    assert kind == "classifier" or (found["prediction"] == labels).mean() > 0.6


if __name__ == "__main__":
    for name in (name for name in KINDS if not (SAVED / name).exists()):
        (made := fit(name)).save(SAVED / name)
        np.savetxt(SAVED / name / "expected.txt", probabilities(made.predict(images(30, 1)[0]))[:5], "%.8f")
