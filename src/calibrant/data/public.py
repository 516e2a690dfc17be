"""Public data sets, from their makers' addresses with checksums, or from the folder in `CALIBRANT_DATA`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pooch

from calibrant.core.cache import cache_folder
from calibrant.core.errors import InputError


@dataclass(frozen=True)
class DataSet:
    """`files` gives each file's SHA-256. They come from `address`, and lie in a subfolder called `name`."""

    name: str
    address: str
    files: Mapping[str, str]


GOEMOTIONS = DataSet(
    "goemotions",
    "https://raw.githubusercontent.com/google-research/google-research/master/goemotions/data/",
    {
        "train.tsv": "1c254a142be5c00e80d819b9ae1bbd36d94b2eeb8f4b1271846508d57e57d9c5",
        "dev.tsv": "575489c079c9de1097062a01738f998590d6b7ead66dd1c9fd1d2ba01fd8bc62",
        "test.tsv": "0587b2dd8b27b97352adbfc3fb083d46005c8946657fdc2b1ca8b1cc7f1f8be4",
        "emotions.txt": "45c3ef86782d2a4d7fedcd6d8c111aa0d0e94720689bd164fac94fefb4495a89",
        "ekman_mapping.json": "d6b1fea382917c1685c42e1324a0344106be9390f52a3850ce032656d103a328",
    },
)
EMOINT = DataSet(
    "emoint",
    "https://saifmohammad.com/WebDocs/EmoInt%20Train%20Data/",
    {
        "anger-ratings-0to1.train.txt": "6fcfb170a804f93cb737713eeac3bb4528a9dc426d183691ad02673ccd4530e8",
        "fear-ratings-0to1.train.txt": "401cc28cd9e0bbbb1cfc88847d63ada0a83a388f853abe14fc153407956c80bc",
        "joy-ratings-0to1.train.txt": "d34cdae6a142541b874924ff4f998e14b7175e18e3235b7a5a5ace132f569c16",
        "sadness-ratings-0to1.train.txt": "9bb74c8c9b2c80a5555ac7c410176106db5cbf4ba84be3c6911cd24e0b7d2e04",
    },
)
# These are looked for and never downloaded, so each address is a page for people.
WIKITEXT = DataSet(
    "corpus/wikitext-2",
    "https://huggingface.co/datasets/Salesforce/wikitext",
    {"wiki.test.tokens": "d790b833ef8cf03a90db7bf1271b7520b83c45ce07ba3c1a9699df81e239eca0"},
)
COLA = DataSet(
    "cola",
    "https://nyu-mll.github.io/CoLA/",
    {"in_domain_train.tsv": "f320a10f92d3bce6b29152fde322a362eac39238e50d8de0c8815457fdf4fc12"},
)
WNUT = DataSet(
    "ner",
    "https://github.com/leondz/emerging_entities_17",
    {"emerging.dev.conll": "e053b752b8155113ca66e7db08af5f2f5f43ab993694e4774f1ec5bad42312d8"},
)


def find(data_set: DataSet) -> tuple[Path | None, list[str]]:
    """A set's only file, if it lies where `fetch` looks, and a warning if it is not the original."""
    [(name, checksum)] = data_set.files.items()
    if not (path := _root() / data_set.name / name).is_file():
        return None, []
    return path, [] if pooch.file_hash(path) == checksum else [_differs(path)]


def fetch(data_sets: Sequence[DataSet]) -> tuple[Path, list[str]]:
    """The folder that holds these data sets, and a warning for each of the user's files that is not the original.

    With `CALIBRANT_DATA` set, nothing is downloaded and nothing is written.
    """
    own, root = os.environ.get("CALIBRANT_DATA"), _root()
    advice, warnings = [], []
    reason = f"CALIBRANT_DATA is {root}, which lacks some files" if own else ""
    for data_set in data_sets:
        missing = []
        for name, checksum in data_set.files.items():
            path = root / data_set.name / name
            intact = path.is_file() and pooch.file_hash(path) == checksum
            if own and path.is_file() and not intact:
                warnings.append(_differs(path))
            elif not intact and (reason := reason or _download(data_set.address + name, checksum, path)):
                missing.append(name)
        if missing:
            advice.append(f"Put {', '.join(missing)} from {data_set.address} into {root / data_set.name}.")
    if advice:
        other = (
            "unset it, to download them" if own else "set CALIBRANT_DATA to a folder that is laid out alike"
        )
        raise InputError(f"{reason}. {' '.join(advice)} Or {other}.")
    return root, warnings


def _root() -> Path:
    own = os.environ.get("CALIBRANT_DATA")
    return Path(own).expanduser() if own else cache_folder("data")


def _differs(path: Path) -> str:
    return f"{path} differs from the published file, so results may not be comparable."


def _download(address: str, checksum: str, path: Path) -> str:
    """Why it failed, or nothing. pooch moves the file into place only once its checksum is right."""
    logger = pooch.get_logger()
    level = logger.level
    logger.setLevel("WARNING")
    try:
        pooch.retrieve(address, checksum, path.name, path.parent)
    except OSError as error:  # which the errors of requests are too
        return f"Downloading {address} failed ({type(error).__name__})"
    except ValueError:
        return f"The file at {address} does not have the expected checksum"
    finally:
        logger.setLevel(level)
    return ""
