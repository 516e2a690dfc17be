import math

import pytest
import torch
from torch import nn

from calibrant.core.cache import cache_folder
from calibrant.core.errors import InputError
from calibrant.data.questions.judges import Question
from calibrant.models.loading import weights
from calibrant.models.qa.evidence import Asking, condense, rivals
from calibrant.models.qa.extractive import ExtractiveReader
from calibrant.models.qa.generative import GenerativeReader
from calibrant.models.qa.noise import INSERTED_RATE, inserted_dropout
from calibrant.models.qa.opening import open_answerer, open_member
from calibrant.models.qa.spans import MAX_SPAN, mask_null, owners, top_spans, window_starts
from calibrant.models.running.dropout import FixedDropout
from tests.commands.answer import toys

KINDS = ["extractive", "causal", "encoder-decoder"]
QUESTIONS = [Question(row["question"], row["context"]) for row in toys.rows(6, each=1)]


def opened(kind="extractive", model=None, **reading):
    if kind != "extractive":
        reading = {"prompt": toys.PROMPT, "max_new_tokens": 5} | reading
    return open_answerer(model or toys.model(kind), Asking(**reading), tokenizer=toys.tokenizer(kind))


@pytest.mark.parametrize("allow_null", [False, True])
def test_top_spans_match_brute_force(allow_null):
    logits = torch.randn(50, 2, generator=torch.Generator().manual_seed(0))
    logits[0], logits[2, 0], logits[45, 1] = 3, 4, 4
    pairs = [(0, 0)] * allow_null + [(i, j) for i in range(1, 50) for j in range(i, min(i + MAX_SPAN, 50))]
    pairs.sort(key=lambda pair: -logits[pair[0], 0] - logits[pair[1], 1])
    assert top_spans(mask_null(logits, allow_null), 20)[0].tolist() == [list(pair) for pair in pairs[:20]]


@pytest.mark.parametrize(("tokens", "room"), [(5, 5), (6, 5), (100, 12), (301, 30), (9, 1)])
def test_each_token_is_read_well_inside_a_window(tokens, room):
    starts = window_starts(tokens, room)
    at = torch.arange(tokens)
    inside = at - torch.tensor(starts)[owners(tokens, starts, room)]
    context = torch.minimum(inside, room - 1 - inside)
    assert (context >= torch.minimum(at, tokens - 1 - at).clamp(max=room // 6)).all()


def test_the_span_probability_is_normalised_over_the_passage_alone():
    model, tokenizer = toys.model(), toys.tokenizer()
    for question, answer in zip(QUESTIONS, opened().answer(QUESTIONS), strict=True):
        output = model(**tokenizer(question.text, question.context, return_tensors="pt"))
        passage = slice(len(question.text.split()) + 2, -1)
        joint = torch.outer(
            output.start_logits[0, passage].softmax(0), output.end_logits[0, passage].softmax(0)
        )
        first, last = divmod(int(joint.triu().argmax()), len(joint))
        assert answer.text.split() == question.context.split()[first : last + 1]
        assert math.exp(answer.log_confidence) == pytest.approx(joint[first, last].item(), rel=1e-4)


def pointing_at(word, null=0.0):
    """A model whose start and end logits are 5 on this word, `null` on [CLS] and 0 elsewhere."""
    model = toys.model()

    def point(module, args, kwargs, output):
        ids = kwargs["input_ids"]
        output.start_logits = output.end_logits = 5.0 * (ids == toys.VOCABULARY[word]) + null * (ids == 2)

    model.register_forward_hook(point, with_kwargs=True)
    return model


def test_a_long_passage_has_one_softmax_over_all_its_windows():
    question = Question("w7 w2", " ".join(["w1"] * 180 + ["w7"] + ["w1"] * 19))
    [answer] = opened(model=pointing_at("w7"), max_length=24).answer([question], cache=False)
    assert (answer.text, answer.choices.tolist()) == ("w7", [181, 181])
    assert answer.log_confidence == pytest.approx(2 * math.log(math.exp(5) / (math.exp(5) + 199)))


def test_no_answer_wins_only_where_it_is_allowed_and_nothing_beats_it():
    questions, model = [Question("w2", "w1 w1"), Question("w2", "w1 w7")], pointing_at("w7", null=3.0)
    for allow_null, expected in ((True, ["", "w7"]), (False, ["w1", "w7"])):
        answers = opened(model=model, allow_null=allow_null).answer(questions, cache=False)
        assert [answer.text for answer in answers] == expected


@pytest.mark.parametrize("kind", KINDS[1:])
def test_generation_matches_a_plain_greedy_loop(kind):
    model, tokenizer = toys.model(kind), toys.tokenizer(kind)
    for question, answer in zip(QUESTIONS, opened(kind).answer(QUESTIONS), strict=True):
        prompt, said, log_probs = tokenizer(f"{question.context} {question.text}")["input_ids"], [], []
        while len(said) < 5 and said[-1:] != [3]:
            inputs = (
                {"input_ids": prompt + said}
                if kind == "causal"
                else {"input_ids": prompt, "decoder_input_ids": [0, *said]}
            )
            best = (
                model(**{name: torch.tensor([ids]) for name, ids in inputs.items()})
                .logits[0, -1]
                .log_softmax(0)
                .max(0)
            )
            said.append(int(best.indices))
            log_probs.append(best.values.item())
        assert answer.choices.tolist() == said
        assert answer.log_confidence == pytest.approx(sum(log_probs) / len(said), abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_an_identical_member_recovers_the_plain_pass(kind):
    answerer = opened(kind)
    for answer in answerer.as_member(QUESTIONS, answerer.answer(QUESTIONS)):
        torch.testing.assert_close(answer.members[0], answer.plain.log_probs[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_varies_by_pass_and_seed_but_not_by_batch_and_leaves_no_mark(kind):
    model = toys.model(kind).train()
    before, state = weights.fingerprint(model), torch.get_rng_state()
    answerer = opened(kind, model)
    answers = answerer.answer(QUESTIONS, cache=False)

    def last(rows, seed):
        return answerer.with_dropout(QUESTIONS[rows], answers[rows], 2, seed, cache=False)[
            -1
        ].dropout.log_probs

    drawn = last(slice(-2, None), 0)
    assert answerer.has_dropout == (kind != "causal")
    assert not torch.allclose(drawn[0], drawn[1], atol=1e-3)
    assert torch.equal(drawn, last(slice(-1, None), 0))
    assert not torch.equal(drawn, last(slice(-1, None), 1))
    assert answerer.answer(QUESTIONS, cache=False)[0].summaries == answers[0].summaries
    assert (
        model.training and weights.fingerprint(model) == before and torch.equal(state, torch.get_rng_state())
    )


def test_dropout_inside_fused_attention_counts_as_the_models_own():
    answerer = opened("causal", toys.model("causal", attention_dropout=0.3))
    [answer] = answerer.with_dropout(QUESTIONS[:1], answerer.answer(QUESTIONS[:1]), 2, 0)
    assert answerer.has_dropout
    assert not torch.allclose(*answer.dropout.log_probs, atol=1e-3)


def test_inserted_dropout_has_the_variance_of_inverted_dropout():
    hidden, unit = torch.linspace(-1, 2, 12), torch.linspace(1, -0.5, 12)
    site, draws = nn.Identity(), 40_000
    with inserted_dropout([site]), FixedDropout(0, 0, 1, {}):
        outputs = site(hidden.expand(1, draws + 1, -1))[0] @ unit
    expected = INSERTED_RATE / (1 - INSERTED_RATE) * (unit * hidden).square().sum()
    squares = (outputs[1:] - hidden @ unit).square()
    assert abs(squares.mean() - expected) < 4 * squares.std() / math.sqrt(draws)
    assert outputs[0] == pytest.approx(float(hidden @ unit), abs=1e-5)
    assert torch.equal(site(hidden), hidden)


@pytest.mark.parametrize("choices", [1, 3, 40])
def test_condensed_steps_sum_to_one_and_ignore_an_offset(choices):
    logits = torch.randn(4, choices, generator=torch.Generator().manual_seed(0))
    candidates = rivals(logits, torch.zeros(4, dtype=torch.long))
    log_probs = condense(logits, candidates)
    torch.testing.assert_close(log_probs.exp().sum(1), torch.ones(4).double())
    torch.testing.assert_close(log_probs[:, 0], logits.double().log_softmax(1)[:, 0])
    torch.testing.assert_close(log_probs, condense(logits.double() + 100, candidates))


def test_the_cache_serves_subsets_and_survives_damage(monkeypatch):
    first, calls, read = opened().answer(QUESTIONS), [], ExtractiveReader.read
    monkeypatch.setattr(ExtractiveReader, "read", lambda *args: calls.extend(args[2]) or read(*args))
    assert opened().answer(QUESTIONS[::-2])[0].summaries == first[-1].summaries
    assert not calls
    file = next(path for path in cache_folder().rglob("*") if path.is_file())
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert [answer.text for answer in opened().answer(QUESTIONS)] == [answer.text for answer in first]
    assert len(calls) == 1
    opened(model=toys.model(seed=1)).answer(QUESTIONS)
    assert len(calls) == 1 + len(QUESTIONS)


def test_a_long_prompt_loses_its_passage_and_never_its_question():
    reader = GenerativeReader(toys.tokenizer("causal"), Asking("causal", 16, prompt=toys.PROMPT))
    prompt = reader.prompt(Question("w5 w6", "w1 " * 100))
    assert prompt.truncated and prompt.size <= 16
    assert reader.tokenizer.decode(prompt.ids).endswith("w1 w5 w6")
    with pytest.raises(InputError, match="raise --max-length"):
        reader.prompt(Question("w5 " * 20))


def test_a_chat_template_wraps_the_prompt_and_braces_in_a_passage_stay_text():
    tokenizer = toys.tokenizer("causal")
    tokenizer.chat_template = "w0 {{ messages[0].content }} w9"
    reader = GenerativeReader(tokenizer, Asking("causal", 16, prompt=toys.PROMPT))
    assert tokenizer.decode(reader.prompt(Question("w5", "{question}")).ids) == "w0 [UNK] w5 w9"


def test_models_that_cannot_serve_are_refused(tmp_path):
    with pytest.raises(InputError, match="does not answer questions"):
        opened(model=toys.model().bert)
    with pytest.raises(InputError, match="not a transformers model"):
        opened(model=nn.Linear(2, 2))
    with pytest.raises(InputError, match="at most 64 tokens"):
        opened("causal", max_length=62)
    with pytest.raises(InputError, match="has no passage"):
        opened().check([Question("w1")])
    with pytest.raises(InputError, match="is causal"):
        open_member(toys.model("causal"), opened(), tokenizer=toys.tokenizer())
    with pytest.raises(InputError, match="another tokenizer"):
        open_member(toys.model(), opened(), tokenizer=toys.tokenizer("causal"))
    model = toys.model()
    headless = {name: weight for name, weight in model.state_dict().items() if "qa_outputs" not in name}
    model.save_pretrained(tmp_path, state_dict=headless)
    with pytest.raises(InputError, match="untrained head"):
        open_answerer(tmp_path, Asking(), tokenizer=toys.tokenizer())
