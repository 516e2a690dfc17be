"""What the results of `pretrain` and `finetune` share."""

import numpy as np

from calibrant.core.results import Results
from calibrant.models.loading.provenance import SEEN_FILE
from calibrant.models.pooled import HEAD_FILE
from calibrant.training.checkpoint import CHECKPOINT
from calibrant.training.learner import ADAPTER
from calibrant.training.record import RECORD, TrainedRun

MODEL_FILES = (
    *("config.json", "generation_config.json", "model.safetensors", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
    *(HEAD_FILE, ADAPTER, SEEN_FILE, CHECKPOINT, RECORD),
)
"""What a run may write at the top of its folder."""
_CURVE_POINTS = 200


def describe_run(run: TrainedRun, *, selected: bool) -> Results:
    """`curve` holds the mean training loss of each stretch of steps, at the stretch's last step."""
    history = run.history
    stretches = np.array_split(np.array(history.losses), min(_CURVE_POINTS, history.step))
    return {
        **run.facts,
        "settings": {name: value for name, value in run.settings.items() if not name.endswith("_hash")},
        "steps": history.step,
        "tokens": history.tokens,
        "tokens_per_second": history.tokens / history.seconds,
        "curve": {"step": np.cumsum(list(map(len, stretches))), "loss": [part.mean() for part in stretches]},
        "evaluations": history.evaluations,
        "kept": history.best if selected else history.evaluations[-1],
    }
