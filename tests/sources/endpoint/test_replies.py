import math

import numpy as np
import pytest

from calibrant import InputError
from calibrant.sources.endpoint.replies import Step, read_steps, score, tokens_needed
from tests.sources.endpoint.mock import completion


def probs(answers, *steps):
    return np.exp(score(read_steps(completion(*steps)), answers).logits)


def shares(*masses):
    return pytest.approx(np.array(masses) / sum(masses))


def test_spellings_of_a_label_add_up_and_other_words_do_not():
    assert probs(["no", "yes"], {"Yes": 0.5, " yes": 0.1, "No": 0.3, "Not": 0.05}) == shares(1, 2)
    twins = [Step("a", [("a", 0.25), ("a", 0.25), ("b", 0.5)])]
    assert np.exp(score(twins, ["a", "b"]).logits) == shares(1, 1)


def test_a_label_that_is_not_listed_lies_below_the_last_that_is():
    assert probs(["ant", "bee", "cow"], {"ant": 0.6, "So": 0.1}) == shares(0.6, 0.05, 0.05)
    assert probs(["ant", "bee", "cow"], {"ant": 0.6, "So": 0.36}) == shares(0.6, 0.01, 0.01)
    assert 0 < probs(["ant", "bee"], {"ant": 1.0})[1] < 1e-6


@pytest.mark.parametrize("never", [None, -9999, -math.inf, -3.4e38])
def test_a_log_probability_of_zero_is_censored(never):
    reply = completion({"ant": 0.6, "So": 0.1, "bee": 0.3})
    reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"][2]["logprob"] = never
    found = score(read_steps(reply), ["ant", "bee"])
    assert np.exp(found.logits) == shares(0.6, 0.05) and found.censored == 1


def test_later_tokens_tell_apart_labels_that_begin_alike():
    labels = ["card", "card arrival", "card fee", "cash"]
    steps = {"**": 0.5, "cash": 0.1}, {"card": 0.8, "cash": 0.2}, {"_fee": 0.5, " arr": 0.3, "**": 0.2}
    assert probs(labels, *steps) == shares(0.4 * 0.2, 0.4 * 0.3, 0.4 * 0.5, 0.1 + 0.5 * 0.2)
    assert probs(labels, {"cash": 0.7, "card": 0.3}) == shares(0.1, 0.1, 0.1, 0.7)
    assert probs(["1", "10"], {"1": 0.9, "x": 0.1})[0] > 0.99
    assert tokens_needed(labels) > tokens_needed(["ant", "bee"])
    with pytest.raises(InputError, match="cannot tell"):
        tokens_needed(["Cash", "cash"])


@pytest.mark.parametrize(
    "choice",
    [
        {"message": {"refusal": "I cannot."}, "logprobs": {"content": None, "refusal": []}},
        {"finish_reason": "content_filter"},
        {"message": {"content": ""}, "finish_reason": "stop", "logprobs": None},
    ],
)
def test_a_refusal_favours_no_label(choice):
    found = score(read_steps({"choices": [choice]}), ["ant", "bee"])
    assert np.exp(found.logits) == shares(1, 1) and not found.mass


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (completion({"ant": math.nan}), "nan as a log-probability"),
        (completion({"ant": 2.0}), "as a log-probability"),
        (completion({"<think>": 1.0}), "starts by thinking"),
        ({"choices": []}, "not a chat completion"),
        ([], "not a chat completion"),
    ],
)
def test_odd_replies_are_refused(reply, message):
    with pytest.raises(InputError, match=message):
        read_steps(reply)
