"""`calibrant audit bias`."""

from typing import Annotated

import calibrant
from calibrant.cli import options as shared
from calibrant.cli.options import argument, option
from calibrant.cli.output import say, show


def bias(
    model: Annotated[str, argument("MODEL", "A GPT-2 or Llama-family name or folder.")],
    out: shared.Out,
    probe: Annotated[
        str, option("gender|nationality|FILE", "The templates, subjects and word lists.")
    ] = "gender",
    other_probe: Annotated[
        str | None,
        option("PROBE|none", "A second bias to compare edges with. The default is a built-in one."),
    ] = None,
    finetuned: Annotated[str | None, option("MODEL", "A fine-tuned copy to compare edges with.")] = None,
    metric: Annotated[
        str, option("difference|probability", "The gap between the two sides, or the first side alone.")
    ] = "difference",
    corruption: Annotated[str, option("nonsense|word", "What replaces the subject.")] = "nonsense",
    ig_steps: Annotated[
        int | None, option("N", "Use integrated gradients (EAP-IG), with N steps, such as 5.")
    ] = None,
    top: Annotated[int, option("N", "Edges to report. Those of them that raise the bias are ablated.")] = 100,
    draws: Annotated[int, option("N", "Sets of random edges to ablate as a control.")] = 10,
    prompts: Annotated[int | None, option("N", "Score edges on at most this many prompts.")] = None,
    corpus: Annotated[str | None, option("PATH", "Text to measure perplexity on.")] = None,
    cola: Annotated[
        str | None, option("FILE", "Sentences labelled as acceptable or not, such as CoLA.")
    ] = None,
    ner: Annotated[
        str | None, option("FILE", "Words with BIO tags in CoNLL's layout, such as WNUT-17.")
    ] = None,
    price_tokens: Annotated[int, option("N", "Tokens to sample from each of those three.")] = 5000,
    seed: shared.Seed = 0,
    encoding: shared.Encoding = None,
    device: shared.Device = None,
) -> None:
    """Find and ablate the circuits of a language model's bias.

    The price is measured on --corpus, --cola and --ner, or on the public sets in CALIBRANT_DATA.
    """
    show(calibrant.audit_bias(**locals()).results, out)
    say(f"Ablation: {out / 'ablation'}")
