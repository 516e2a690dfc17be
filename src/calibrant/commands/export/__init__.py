"""`export`."""

from typing import Any

from calibrant.commands.predict import opened_predictor
from calibrant.core.arguments import PathLike
from calibrant.core.errors import InputError
from calibrant.serving.deployed import Deployed
from calibrant.serving.graph import onnx_graph
from calibrant.serving.onnx import check_installed
from calibrant.serving.predictor import Predictor
from calibrant.storage.folders import OutputFile


def export(
    predictor: PathLike | Predictor,
    *,
    onnx: PathLike,
    example: Any = None,
    model: Any = None,
    adapter: PathLike | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Write the model, its calibration and its decision rules to the file `onnx`, as one graph.

    A model that takes tensors needs an `example` batch of its inputs. The graph is written only if ONNX Runtime
    reproduces the predictor's probabilities to 1e-4.
    """
    check_installed()
    output, device = OutputFile(onnx), None if isinstance(predictor, Predictor) else "cpu"
    opened = opened_predictor(
        predictor,
        model=model,
        adapter=adapter,
        member=None,
        trust_remote_code=trust_remote_code,
        device=device,
    )
    if not isinstance(opened._service, Deployed):
        raise InputError("export takes a predictor from compare, fit or distill.")
    graph = onnx_graph(opened._service, example)
    with output.replace() as temporary:
        temporary.write_bytes(graph)
