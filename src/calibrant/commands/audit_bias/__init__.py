"""`audit bias`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from calibrant.core.options import Chance, Loading, Option, Out, PathLike, Reading
from calibrant.core.signature import Only, public

if TYPE_CHECKING:
    from calibrant.engine.results import Result


@dataclass(frozen=True, kw_only=True)
class BiasRequest(Chance):
    topic = "The audit"

    probe: Annotated[
        PathLike | Mapping[str, Any],
        Option("gender|nationality|FILE", "The templates, subjects and word lists."),
    ] = "gender"
    other_probe: Annotated[
        PathLike | Mapping[str, Any] | None,
        Option("PROBE|none", "A second bias to compare edges with. The default is a built-in one."),
    ] = None
    finetuned: Annotated[Any, Option("MODEL", "A fine-tuned copy to compare edges with.")] = None
    metric: Annotated[
        str, Option("difference|probability", "The gap between the two sides, or the first side alone.")
    ] = "difference"
    corruption: Annotated[str, Option("nonsense|word", "What replaces the subject.")] = "nonsense"
    ig_steps: Annotated[
        int | None, Option("N", "Use integrated gradients (EAP-IG), with N steps, such as 5.")
    ] = None
    top: Annotated[int, Option("N", "Edges to report. Those of them that raise the bias are ablated.")] = 100
    draws: Annotated[int, Option("N", "Sets of random edges to ablate as a control.")] = 10
    prompts: Annotated[int | None, Option("N", "Score edges on at most this many prompts.")] = None
    corpus: Annotated[PathLike | None, Option("PATH", "Text to measure perplexity on.")] = None
    cola: Annotated[
        PathLike | None, Option("FILE", "Sentences labelled as acceptable or not, such as CoLA.")
    ] = None
    ner: Annotated[
        PathLike | None, Option("FILE", "Words with BIO tags in CoNLL's layout, such as WNUT-17.")
    ] = None
    price_tokens: Annotated[int, Option("N", "Tokens to sample from each of those three.")] = 5000


@public(closing="Ablation: {out}/ablation")
def audit_bias(
    model: Annotated[Any, Option("MODEL", "A GPT-2 or Llama-family name or folder.")],
    *,
    out: Out = None,
    request: BiasRequest,
    reading: Annotated[Reading, Only("encoding")],
    loading: Annotated[Loading, Only("revision", "tokenizer", "device")],
) -> "Result":
    """Find and ablate the circuits of a language model's bias.

    The price is measured on --corpus, --cola and --ner, or on the public sets in CALIBRANT_DATA.

    In Python, `model` and `finetuned` may be loaded models, which are never changed, and a probe may be a dict.

    Example:
        calibrant audit bias openai-community/gpt2 --probe gender --out audit
    """
    from calibrant.commands.audit_bias.run import run_bias
    from calibrant.commands.audit_bias.saving import ablation_output
    from calibrant.engine.running import run_and_save

    if out is not None:
        ablation_output(out)
    return run_and_save("audit bias", out, partial(run_bias, model, request, loading))
