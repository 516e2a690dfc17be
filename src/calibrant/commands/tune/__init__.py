"""`tune`."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from calibrant.core.errors import InputError
from calibrant.core.launch import is_launched
from calibrant.core.options import Chance, Loading, Option, PathLike, Reading, Splits
from calibrant.core.settings import check_choice, check_count, check_number
from calibrant.core.signature import Only, public
from calibrant.methods.registry import ENTRIES

if TYPE_CHECKING:
    from calibrant.engine.results import Result

_FOR_ROWS = ("val", "task", "labels", "text_pair_column", "label_column", "group_column", "max_length")
_FOR_METHODS = ("scores", "adapter", "unlabelled", "tokenizer", "score_columns", "dtype")
_UNUSED = {"finetune": _FOR_METHODS, "pretrain": (*_FOR_METHODS, *_FOR_ROWS, "revision")}


@dataclass(frozen=True, kw_only=True)
class TuneSplits(Splits):
    val: Annotated[Any, Option("FILE", "Labelled rows that score each trial.")] = None
    train: Annotated[Any, Option("FILE", "Training rows. For pretrain, the corpus.")] = None


def _closing(result: "Result") -> str:
    return "For compare --config: {out}/config.json" if "config" in result.results else "Model: {out}/model"


@public(without=("label_map", "member", "layers"), closing=_closing)
def tune(
    model: Annotated[
        Any, Option("MODEL", "A Hugging Face name or folder. For pretrain, a preset: tiny.")
    ] = None,
    *,
    target: Annotated[str, Option("METHOD|finetune|pretrain", "Whose settings to search.")],
    out: Annotated[
        PathLike, Option("DIR", "Folder for the trials and the report. A search there is resumed.")
    ],
    trials: Annotated[int, Option("N", "Trials in all, with those of earlier runs.")] = 30,
    space: Annotated[
        PathLike | Mapping[str, Any] | None,
        Option("FILE", "JSON with the settings to search or to hold fixed."),
    ] = None,
    max_cost: Annotated[
        float | None, Option("C", "Skip settings predicted to cost more: seconds, or FLOPs for pretrain.")
    ] = None,
    splits: Annotated[TuneSplits, Only("train", "val", "unlabelled")],
    reading: Reading,
    loading: Loading,
    chance: Chance,
) -> "Result":
    """Find the best settings at each cost.

    They are those of a method, of fine-tuning or of pre-training. To resume a search that was stopped, repeat it.
    More --trials extend it.

    Example:
        calibrant tune my-model --target sghmc --train train.csv --val val.csv --out tuned
    """
    from calibrant.search.sampler import require_optuna

    start = time.perf_counter()
    require_optuna()
    from calibrant.commands.tune import page
    from calibrant.commands.tune.run import run_tune
    from calibrant.commands.tune.spaces import read_wishes
    from calibrant.commands.tune.targets import TRAINING, finetune_target, method_target, pretrain_target
    from calibrant.commands.tune.trials import files_of
    from calibrant.engine.progress import progress_bar
    from calibrant.engine.request import Request
    from calibrant.engine.results import Result, check_output
    from calibrant.storage.runs import RunFolder

    target = str(target).strip().lower()
    check_choice("target", target, [*TRAINING, *ENTRIES])
    check_count("trials", trials)
    check_number("max_cost", max_cost, optional=True)
    given = vars(splits) | vars(reading) | vars(loading)
    for name in _UNUSED.get(target, ()):
        if given[name] is not None:
            raise InputError(
                f"--{name.replace('_', '-')} has no effect with --target {target}. Leave it out."
            )
    if is_launched():
        raise InputError("tune runs in one process. Start it without a launcher.")
    if target == "finetune" and any(part is None for part in (model, splits.train, splits.val)):
        raise InputError("To tune finetune, give the MODEL to start from, --train and --val.")
    wishes = read_wishes(space)
    check_output(out, "tune")
    folder = RunFolder(out, "tune", files_of(target))
    with progress_bar() as progress:
        if target == "pretrain":
            chosen = pretrain_target(
                model, splits.train, wishes, reading.text_column, loading.device, progress
            )
        else:
            request = Request(model=model, splits=splits, reading=reading, loading=loading, seed=chance.seed)
            if target == "finetune":
                chosen = finetune_target(request, wishes, progress)
            else:
                chosen = method_target(ENTRIES[target], request, wishes, progress)
        with folder.held():
            results = run_tune(chosen, trials, max_cost, chance.seed, folder.path, progress)
            results["seconds"]["total"] = time.perf_counter() - start
            result = Result(page, results)
            result.save(out)
    return result
