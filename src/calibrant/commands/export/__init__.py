"""`export`."""

from dataclasses import replace
from typing import Annotated, Any

from calibrant.core.options import Option, PathLike, Reopening, Saved
from calibrant.core.signature import public


@public(without=("member", "device", "dtype", "endpoint", "max_requests"), closing="Graph: {onnx}")
def export(
    predictor: Saved,
    *,
    onnx: Annotated[PathLike, Option("FILE", "The .onnx file to write.")],
    example: Annotated[
        Any, Option("", "A batch of inputs, for a model that takes tensors.", "python")
    ] = None,
    reopening: Reopening,
) -> None:
    """Write a predictor as one ONNX graph.

    The graph holds the model, its calibration and its decision rules. It is written only if ONNX Runtime reproduces
    the predictor's probabilities to 1e-4.

    Example:
        calibrant export run --onnx triage.onnx
    """
    from calibrant.serving.graph import onnx_graph
    from calibrant.serving.onnx import check_installed
    from calibrant.serving.predictor import Predictor, open_predictor
    from calibrant.storage.folders import OutputFile

    check_installed()
    output, device = OutputFile(onnx), None if isinstance(predictor, Predictor) else "cpu"
    graph = onnx_graph(open_predictor(predictor, replace(reopening, device=device)), example)
    with output.replace() as temporary:
        temporary.write_bytes(graph)
