"""What a single-pass predictor costs beside a plain forward pass of the Banking77 model, from texts to a table.

    python -m benchmarks.speed.single_pass blocks|adapters

The plain pass is Transformers alone, at its best: sorted by length, in batches of 32, with no hooks and no
adapter. The cost does not depend on what was fitted, so the fits are small and the adapters random. Times are
CPU seconds on one thread. The contestants take turns, and each round's ratio is taken.
"""

import statistics
import sys
import time

import peft
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import calibrant
from benchmarks.common.timing import in_turns, ratio
from benchmarks.methods.single_pass_cases import banking77

ROWS, ROUNDS, FIT_ROWS = 250, 3, 40


def main(which: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    case = banking77()
    texts = [case.test[0][row] for row in torch.randperm(len(case.test[0]))[:ROWS]]
    tokenizer = AutoTokenizer.from_pretrained(case.model)

    def opened() -> torch.nn.Module:
        return AutoModelForSequenceClassification.from_pretrained(case.model, dtype=torch.float32).eval()

    model = opened()

    @torch.inference_mode()
    def plain(texts: list[str]) -> torch.Tensor:
        ids = sorted(tokenizer(texts, truncation=True)["input_ids"], key=len)
        batches = (
            tokenizer.pad({"input_ids": ids[i : i + 32]}, return_tensors="pt") for i in range(0, len(ids), 32)
        )
        return torch.cat([model(**batch).logits for batch in batches])

    def fitted(model: torch.nn.Module, method: object) -> calibrant.Predictor:
        val = tuple(part[:FIT_ROWS] for part in case.val)
        return calibrant.fit(model, method, val=val, tokenizer=tokenizer, device="cpu")

    def adapted(targets: str | list[str]) -> calibrant.Predictor:
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets, init_lora_weights=False)
        return fitted(peft.get_peft_model(opened(), config), calibrant.TFBSinglePass(sigma=0.01, draws=2))

    contestants = {"plain pass": plain}
    if which == "blocks":
        for curvature in ("diagonal", "kronecker"):
            contestants[f"single-pass, {curvature}"] = fitted(
                model, calibrant.SinglePass(curvature=curvature)
            ).predict
    else:
        contestants["tfb-single-pass, queries and values"] = adapted(["query", "value"]).predict
        contestants["tfb-single-pass, every linear layer"] = adapted("all-linear").predict
    for run in contestants.values():
        run(texts[:32])
    seconds = in_turns(contestants, texts, ROUNDS, time.process_time)
    for label, times in seconds.items():
        print(f"{label}: {statistics.median(times):.2f} s, {ratio(times, seconds['plain pass'])}")


if __name__ == "__main__":
    main(sys.argv[1])
