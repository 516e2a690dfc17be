"""The logit variance that `tfb-single-pass` propagates, before its correction, against draws of TFB's noise.

python -m benchmarks.methods.tfb_variance ADAPTER TEXTS.csv SIGMA    # a binary classifier's adapter
"""

import sys

import pandas as pd
import scipy.stats

from calibrant.core.task import Task
from calibrant.methods.blocks.propagation import Propagation
from calibrant.methods.lora.noise import AdapterNoise
from calibrant.methods.lora.tfb_single_pass import unit_noise
from calibrant.models import TextInputs, open_model
from calibrant.sources.classifier import Classifier

ROWS, DRAWS = 150, 30


def main(adapter: str, path: str, sigma: float) -> None:
    runner = Classifier(task=Task("binary", ("0", "1")), models=(open_model(adapter, device="cpu"),))
    texts = TextInputs(pd.read_csv(path).text[:ROWS].tolist())
    with runner.interior(texts) as inside:
        noise = tuple(layer.scaled(sigma**2) for layer in unit_noise(inside, texts))
        propagated = Propagation(noise, 1, centred=False, full=False).moments(inside, texts)[1, :, 0]
    sampled = AdapterNoise(sigma, DRAWS, seed=0).logits(texts, runner).var(0)[:, 0]
    low, median, high = (sampled / propagated).quantile(sampled.new_tensor([0.25, 0.5, 0.75])).tolist()
    print(f"{len(texts)} rows, {DRAWS} draws")
    print(f"sampled / propagated variance: median {median:,.0f}, quartiles {low:,.0f} and {high:,.0f}")
    print(f"rank correlation: {scipy.stats.spearmanr(sampled, propagated).statistic:.2f}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]))
