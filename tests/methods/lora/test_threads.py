"""The predictors that hook or perturb the model, all at once on the one model that they share."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pandas as pd

import calibrant
from tests.tiny_models import tiny_module, tiny_peft, tiny_tokenizer

METHODS = {
    "map": {},
    "single-pass": {"blocks": 1},
    "laplace-blocks": {"blocks": 1, "draws": 2},
    "mc-dropout-full": {"draws": 2},
    "tfb": {"sigma": 0.1, "draws": 2},
    "tfb-single-pass": {"sigma": 0.1, "draws": 2},
    "laplace-lora": {"prior_precision": 100, "draws": 4},
    "mc-dropout-lora": {"draws": 2},
}


def test_threads_get_the_answers_that_they_would_get_alone():
    texts = [f"{number} " + "ab" * (number % 4) for number in range(18)]
    val, test = ((part, [0, 1, 2] * (len(part) // 3)) for part in (texts[:15], texts[15:]))
    model = tiny_peft(tiny_module())
    result = calibrant.compare(
        model, tokenizer=tiny_tokenizer(), val=val, test=test, methods=METHODS, detector="none"
    )
    calls = list(product([result.predictors[name] for name in METHODS], [texts[:2], texts[2:7]]))
    with ThreadPoolExecutor(len(calls)) as pool:
        found = list(pool.map(lambda call: call[0].predict(call[1]), calls))
    for (predictor, part), frame in zip(calls, found, strict=True):
        pd.testing.assert_frame_equal(frame, predictor.predict(part))
