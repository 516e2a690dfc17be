"""Find out how far to trust a trained model, and ship honest probabilities.

The public API is `__all__` and nothing else. Names load on first use, so importing this does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from calibrant.methods.registry import ENTRIES as _ENTRIES

if TYPE_CHECKING:
    from calibrant.commands.answer import answer as answer
    from calibrant.commands.audit_bias import audit_bias as audit_bias
    from calibrant.commands.audit_bias.saving import apply_ablation as apply_ablation
    from calibrant.commands.audit_errors import audit_errors as audit_errors
    from calibrant.commands.audit_errors.estimation.estimator import DDRLasso as DDRLasso
    from calibrant.commands.audit_tempering import audit_tempering as audit_tempering
    from calibrant.commands.compare import compare as compare
    from calibrant.commands.compare import fit as fit
    from calibrant.commands.demo import demo as demo
    from calibrant.commands.distill import distill as distill
    from calibrant.commands.evaluate import evaluate as evaluate
    from calibrant.commands.export import export as export
    from calibrant.commands.finetune import finetune as finetune
    from calibrant.commands.fuse import fuse as fuse
    from calibrant.commands.hellaswag import hellaswag as hellaswag
    from calibrant.commands.methods import list_methods as list_methods
    from calibrant.commands.predict import load as load
    from calibrant.commands.predict import predict as predict
    from calibrant.commands.pretrain import pretrain as pretrain
    from calibrant.commands.study_emotions import study_emotions as study_emotions
    from calibrant.commands.tune import tune as tune
    from calibrant.core.errors import InputError as InputError
    from calibrant.engine.estimator import CalibratedClassifier as CalibratedClassifier
    from calibrant.engine.results import Comparison as Comparison
    from calibrant.engine.results import Result as Result
    from calibrant.methods.blocks.laplace_blocks import LaplaceBlocks as LaplaceBlocks
    from calibrant.methods.blocks.single_pass import SinglePass as SinglePass
    from calibrant.methods.lora.laplace import LaplaceLoRA as LaplaceLoRA
    from calibrant.methods.lora.mc_dropout import MCDropoutLoRA as MCDropoutLoRA
    from calibrant.methods.lora.tfb import TFB as TFB
    from calibrant.methods.lora.tfb_single_pass import TFBSinglePass as TFBSinglePass
    from calibrant.methods.passes.deep_ensemble import DeepEnsemble as DeepEnsemble
    from calibrant.methods.passes.mc_dropout_full import MCDropoutFull as MCDropoutFull
    from calibrant.methods.posterior.bootstrap import Bootstrap as Bootstrap
    from calibrant.methods.posterior.head_ensemble import HeadEnsemble as HeadEnsemble
    from calibrant.methods.posterior.hmc import HMC as HMC
    from calibrant.methods.posterior.laplace import Laplace as Laplace
    from calibrant.methods.posterior.mc_dropout import MCDropout as MCDropout
    from calibrant.methods.posterior.sghmc import SGHMC as SGHMC
    from calibrant.methods.posterior.sgld import SGLD as SGLD
    from calibrant.methods.posterior.swag import SWAG as SWAG
    from calibrant.methods.posterior.variational import Variational as Variational
    from calibrant.methods.scaling.beta import Beta as Beta
    from calibrant.methods.scaling.dirichlet import Dirichlet as Dirichlet
    from calibrant.methods.scaling.map import MAP as MAP
    from calibrant.methods.scaling.matrix import Matrix as Matrix
    from calibrant.methods.scaling.mc_temperature import MCTemperature as MCTemperature
    from calibrant.methods.scaling.platt import Platt as Platt
    from calibrant.methods.scaling.quadratic import Quadratic as Quadratic
    from calibrant.methods.scaling.temperature import Temperature as Temperature
    from calibrant.methods.scaling.vector import Vector as Vector
    from calibrant.methods.stack.method import Stack as Stack
    from calibrant.search.sampler import CARBSSampler as CARBSSampler
    from calibrant.serving.predictor import Predictor as Predictor
    from calibrant.serving.transformers_pipeline import pipeline as pipeline

_EXPORTS = {
    "CARBSSampler": "calibrant.search.sampler",
    "CalibratedClassifier": "calibrant.engine.estimator",
    "Comparison": "calibrant.engine.results",
    "DDRLasso": "calibrant.commands.audit_errors.estimation.estimator",
    "InputError": "calibrant.core.errors",
    "Predictor": "calibrant.serving.predictor",
    "Result": "calibrant.engine.results",
    "answer": "calibrant.commands.answer",
    "apply_ablation": "calibrant.commands.audit_bias.saving",
    "audit_bias": "calibrant.commands.audit_bias",
    "audit_errors": "calibrant.commands.audit_errors",
    "audit_tempering": "calibrant.commands.audit_tempering",
    "compare": "calibrant.commands.compare",
    "demo": "calibrant.commands.demo",
    "distill": "calibrant.commands.distill",
    "evaluate": "calibrant.commands.evaluate",
    "export": "calibrant.commands.export",
    "finetune": "calibrant.commands.finetune",
    "fit": "calibrant.commands.compare",
    "fuse": "calibrant.commands.fuse",
    "hellaswag": "calibrant.commands.hellaswag",
    "list_methods": "calibrant.commands.methods",
    "load": "calibrant.commands.predict",
    "pipeline": "calibrant.serving.transformers_pipeline",
    "predict": "calibrant.commands.predict",
    "pretrain": "calibrant.commands.pretrain",
    "study_emotions": "calibrant.commands.study_emotions",
    "tune": "calibrant.commands.tune",
} | {entry.class_name: entry.module for entry in _ENTRIES.values()}

__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("calibrant")
    if name not in _EXPORTS:
        raise AttributeError(f"module 'calibrant' has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
