"""`tune`."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from calibrant.commands.tune import page
from calibrant.commands.tune.spaces import read_wishes
from calibrant.commands.tune.targets import TRAINING, finetune_target, method_target, pretrain_target
from calibrant.core.arguments import PathLike, decoding
from calibrant.core.errors import InputError
from calibrant.core.launch import is_launched
from calibrant.core.results import strict
from calibrant.core.settings import check_choice, check_count, check_number
from calibrant.engine.progress import progress_bar
from calibrant.engine.request import request_of
from calibrant.engine.results import Result, check_output
from calibrant.methods.registry import ENTRIES
from calibrant.search.sampler import require_optuna
from calibrant.storage.runs import RunFolder

_FOR_ROWS = ("val", "task", "labels", "text_pair_column", "label_column", "group_column", "max_length")
_FOR_METHODS = ("scores", "adapter", "unlabelled", "tokenizer", "score_columns", "revision", "dtype")
_UNUSED = {"finetune": _FOR_METHODS, "pretrain": (*_FOR_METHODS, *_FOR_ROWS)}


@decoding
def tune(
    model: Any = None,
    *,
    target: str,
    out: PathLike,
    train: Any = None,
    val: Any = None,
    trials: int = 30,
    space: PathLike | Mapping[str, Any] | None = None,
    max_cost: float | None = None,
    scores: str | None = None,
    adapter: PathLike | None = None,
    unlabelled: Any = None,
    task: str | None = None,
    labels: PathLike | Sequence[str] | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    max_length: int | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    seed: int = 0,
    score_columns: str | Sequence[str] | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
) -> Result:
    """Find the best settings at each cost for `target`: a method's name, "finetune" or "pretrain".

    For "pretrain", `model` is a preset and `train` is the corpus. The same call resumes a search that was
    stopped, and more `trials` extend it. docs/tune.md describes every argument.
    """
    given = dict(locals())
    start = time.perf_counter()
    require_optuna()
    from calibrant.commands.tune.run import run_tune
    from calibrant.commands.tune.trials import files_of

    target = str(target).strip().lower()
    check_choice("target", target, [*TRAINING, *ENTRIES])
    check_count("trials", trials)
    check_count("seed", seed, least=0)
    check_number("max_cost", max_cost, optional=True)
    for name in _UNUSED.get(target, ()):
        if given[name] is not None:
            raise InputError(
                f"--{name.replace('_', '-')} has no effect with --target {target}. Leave it out."
            )
    if is_launched():
        raise InputError("tune runs in one process. Start it without a launcher.")
    if target == "finetune" and any(part is None for part in (model, train, val)):
        raise InputError("To tune finetune, give the MODEL to start from, --train and --val.")
    wishes = read_wishes(space)
    check_output(out, "tune")
    folder = RunFolder(out, "tune", files_of(target))
    with progress_bar() as progress:
        if target == "pretrain":
            chosen = pretrain_target(model, train, wishes, text_column, device, progress)
        elif target == "finetune":
            chosen = finetune_target(request_of(given), wishes, progress)
        else:
            chosen = method_target(ENTRIES[target], request_of(given), wishes, progress)
        with folder.held():
            results = run_tune(chosen, wishes, trials, strict(max_cost), int(seed), folder.path, progress)
            results["seconds"]["total"] = time.perf_counter() - start
            result = Result(page, results)
            result.save(out)
    return result
