"""What people call their columns. Every name here is folded."""

import re

from calibrant.data.cells import fold

TEXT_WORDS = frozenset(
    {"text", "texts", "sentence", "review", "tweet", "comment", "content", "body", "message", "utterance"}
    | {"document", "input", "query", "question", "prompt", "post", "description", "headline", "sms"}
)
PAIRS = (
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_1", "text_2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
    ("#1_string", "#2_string"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
)
LABEL_NAMES = frozenset(
    {"label", "labels", "label_text", "label_name", "label_id", "gold_label", "true_label"}
)
LABEL_WORDS = frozenset(
    {"label", "labels", "target", "targets", "class", "classes", "category", "categories", "intent", "y"}
    | {"emotion", "emotions", "sentiment", "gold", "truth", "tag", "tags", "topic", "topics", "polarity"}
    | {"actual", "outcome"}
)
TRUE_WORDS = frozenset({"true", "truth", "gold", "actual"})
VALUE_WORDS = frozenset({"value", "score", "rating", "similarity", "intensity"})
ID_WORDS = frozenset({"id", "idx", "index", "uid", "uuid", "guid", "row", "unnamed", "fold", "split"})
PREDICTION_WORDS = frozenset({"pred", "preds", "predicted", "prediction", "predictions", "yhat"})
_OPPOSITES = {
    ("no", "yes"),
    ("n", "y"),
    ("false", "true"),
    ("negative", "positive"),
    ("neg", "pos"),
    ("ham", "spam"),
}

_KNOWN = TEXT_WORDS | LABEL_NAMES | LABEL_WORDS | VALUE_WORDS | ID_WORDS | {n for pair in PAIRS for n in pair}


def words(name: str) -> set[str]:
    """The words of "reviewText", "review_text" or "Review text"."""
    folded = fold(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
    return set(re.findall(r"[^\W_]+", folded.replace("y_hat", "yhat")))


def is_known(name: str) -> bool:
    return fold(name) in _KNOWN


def is_opposite(negative: str, positive: str) -> bool:
    """Whether the first class is the one that people write as 0, and the second as 1."""
    negative, positive = fold(negative), fold(positive)
    denials = [f"{word}{positive}" for word in ("not_", "no_", "non_", "non")]
    return (negative, positive) in _OPPOSITES or negative in denials


def is_saved_index(name: str) -> bool:
    """Whether pandas or R gives this name to the row numbers that it writes."""
    return re.fullmatch(r"Unnamed: [\d.]+|level_\d|__index_level_\d+__|\.\.\.1", name) is not None


def is_id_name(name: str) -> bool:
    return is_saved_index(name) or (bool(words(name) & ID_WORDS) and not words(name) & LABEL_WORDS)


def is_label_name(name: str) -> bool:
    return bool(words(name) & LABEL_WORDS) and not words(name) & PREDICTION_WORDS
