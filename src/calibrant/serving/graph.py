"""`export`: a model, its calibration and its decision rules as one ONNX graph."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from calibrant.core.encoded import Encoded, Inputs
from calibrant.core.errors import InputError
from calibrant.core.likelihood import PROBABILITY_FLOOR
from calibrant.data.scores import CENSORED
from calibrant.models import Model, TextInputs, tensor_rows
from calibrant.models.batching import Batch, TokenRows
from calibrant.models.inputs import MASK
from calibrant.models.network import Network
from calibrant.serving.deployed import Deployed
from calibrant.serving.onnx import Tensors, check_graph, graph_of

GRAPH_FORMAT = 1
_NO_LIMIT = 2**31 - 1
_TEXTS = [
    "Is it ready?",
    "No.",
    "This one is a little longer, so that the others are padded.",
    "Thank you",
    "It is.",
]


def onnx_graph(deployed: Deployed, example: Any) -> bytes:
    """Traced on some rows, and checked against the predictor on another number of rows."""
    package, model = deployed.package, deployed.encoder.model
    _check_exportable(deployed)
    metadata = {"calibrant_format": str(GRAPH_FORMAT), "task": package.task.name, "method": package.method}
    metadata["labels"] = json.dumps(package.task.labels)

    def outputs(encoded: Encoded) -> Tensors:
        return _outputs(deployed, replace(encoded, logits=deployed.encoder.narrow(encoded.logits)))

    def from_scores(tensors: Tensors) -> Tensors:
        """The logarithm of 0 is read as `predict` reads it."""
        logits = tensors["logits"]
        if package.scores == "probs":
            return outputs(Encoded(logits.clamp(math.log(PROBABILITY_FLOOR), -math.log(PROBABILITY_FLOOR))))
        return outputs(Encoded(torch.where(logits.isinf(), -CENSORED * logits.sign(), logits)))

    if model is None:
        logits = torch.randn(5, package.task.width, generator=torch.Generator().manual_seed(0))
        graph = graph_of(from_scores, None, {"logits": logits[:3]}, ("rows",), metadata)
        check_graph(graph, {"logits": logits}, outputs(Encoded(logits)))
        return graph

    sample = _sample(model, example, pairs=package.columns.text_pair is not None)
    with model.traceable(sample, deployed.layers) as (network, run):
        rows = network.rows(sample)
        if network.dtype != torch.float32 or network.device.type != "cpu":
            raise InputError("Only a float32 model on the CPU can be exported. Fit or load it as one.")
        if (padded := isinstance(rows, TokenRows)) and not network.pads:
            raise InputError(f"Padding changes the outputs of {model.name}, so it cannot be exported.")
        if padded:
            metadata |= _about_tokens(network)
        prepare = _padded_as_fitted(network) if padded else _as_given
        axes = ("rows", "tokens") if padded else ("rows",)
        traced, others = (
            network.place(rows.batch(chosen)).tensors for chosen in ([0, 1], range(len(sample)))
        )
        graph = graph_of(lambda x: outputs(run(prepare(x))), network.module, _named(traced), axes, metadata)
        expected = outputs(model.encode(sample, layers=deployed.layers, cache=False).encoded)
    check_graph(graph, _named(others), expected)
    return graph


def _check_exportable(deployed: Deployed) -> None:
    package = deployed.package
    if package.predictor.reruns_model or package.predictor.reads_members:
        raise InputError(
            f"{package.method} runs more of a model than one plain pass, so it has no graph. Export a scaling "
            "method, a posterior over the head or stack: choose one with --select."
        )
    if package.task.options:
        raise InputError(
            "A multiple-choice predictor builds its own prompts, so it has no graph. Serve it from Python."
        )
    package.policy.check_exportable()


def _about_tokens(network: Network) -> dict[str, str]:
    about, most = {"max_length": str(network.max_length or _NO_LIMIT)}, network.family.most_padded
    if (network.max_length or _NO_LIMIT) > most:
        raise InputError(
            f"{network.name} computes a batch of over {most:,} tokens in another way, so a row would depend on "
            f"its batch. Fit again with --max-length {most}, or serve it from Python."
        )
    rules = network.tokenizer and network.tokenizer.standalone(network.max_length)
    return about | {"tokenizer": rules} if rules else about


def _sample(model: Model, example: Any, *, pairs: bool) -> Inputs:
    if example is None:
        if not model.takes_text:
            raise InputError(
                f"{model.name} takes tensors. From Python, pass a batch of its inputs as example=."
            )
        return TextInputs(_TEXTS, _TEXTS[::-1] if pairs else None)
    inputs = tensor_rows(example, "example", labelled=None)[0]
    return inputs.take([row % len(inputs) for row in range(len(_TEXTS))])


def _named(tensors: Tensors) -> Tensors:
    """Arguments given by position become `input_0`, `input_1` and so on."""
    return {f"input_{name}" if name.isdigit() else name: tensor for name, tensor in tensors.items()}


def _as_given(tensors: Tensors) -> Batch:
    by_position = "input_0" in tensors
    return Batch({name.removeprefix("input_") if by_position else name: t for name, t in tensors.items()})


def _padded_as_fitted(network: Network) -> Callable[[Tensors], Batch]:
    """Move any padding to the right, and write it with the id that the model was calibrated with."""

    def prepare(tensors: Tensors) -> Batch:
        leading = (tensors[MASK].cumsum(1) == 0).sum(1, keepdim=True)
        places = torch.arange(tensors[MASK].shape[1]) + leading
        places = torch.where(places < places.shape[1], places, places - places.shape[1])
        moved = {name: tensor.gather(1, places) for name, tensor in tensors.items()}
        ids, mask = moved["input_ids"].masked_fill(moved[MASK] == 0, network.pad_id), moved[MASK]
        if network.tokenizer is not None:
            blank = (mask.sum(1, keepdim=True) == 0) & (torch.arange(mask.shape[1]) == 0)
            ids, mask = ids.masked_fill(blank, network.tokenizer.blank()), mask.masked_fill(blank, 1)
        return Batch(moved | {"input_ids": ids, MASK: mask})

    return prepare


def _outputs(deployed: Deployed, encoded: Encoded) -> dict[str, Tensor]:
    task, prediction = deployed.package.task, deployed.package.predictor.predict(encoded)
    decisions, mean = deployed.package.policy.apply(encoded, prediction), prediction.mean
    if prediction.variance is not None:
        parts = {"prediction": mean, "std": prediction.variance.sqrt()} | decisions
    else:
        confidence = decisions.pop("confidence")
        parts = {"probabilities": mean, **decisions, "confidence": confidence}
        if task.kind == "binary":
            parts |= {
                "probabilities": torch.cat([1 - mean, mean], 1),
                "prediction": parts["prediction"][:, 0],
            }
    return {name: part.float() if part.is_floating_point() else part for name, part in parts.items()}
