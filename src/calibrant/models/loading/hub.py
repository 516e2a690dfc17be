"""Where a model is: in a folder, or at one commit of a repository on the Hugging Face hub.

A repository's files are downloaded here, and then read as a folder's are. Given a name, transformers would take a
file that failed to download for one that does not exist, and ask the hub's bot to convert pickled weights.
"""

import os
from pathlib import Path
from typing import Any

from calibrant.core.errors import InputError
from calibrant.models.loading.quiet import quiet


class Repository(str):
    """A hub name that is tied to a `commit`, perhaps followed by a folder inside the repository.

    `revision` is what was asked for, if anything. `root` is where the commit's files are kept.
    """

    commit: str
    revision: str | None
    root: Path

    @property
    def name(self) -> str:
        return "/".join(self.split("/")[:2])

    @property
    def inner(self) -> str:
        """The folder, with a slash at its end, or nothing."""
        return f"{self}/"[len(self.name) + 1 :]


def locate(
    model: str | os.PathLike[str],
    what: str = "model",
    files: str = "config.json and model.safetensors",
    *,
    revision: str | None = None,
) -> str:
    """A folder's absolute path, or a `Repository`. What looks like a path is never looked up on the hub."""
    if isinstance(model, Repository):
        return model
    text, path = os.fspath(model), Path(os.path.expanduser(model))  # noqa: PTH111, which takes "~no one"
    if not text.strip():
        raise InputError(f"The {what}'s name is empty. Give a folder or a name on the Hugging Face hub.")
    if path.is_dir():
        if revision is not None:
            raise _no_revisions(f"{text} is a folder")
        return str(path.resolve())
    if path.exists():
        raise InputError(f"{text} is a file. Give the folder that holds {files}.")
    local = not isinstance(model, str) or text.startswith((".", "~")) or text.endswith("/")
    if local or path.is_absolute() or len(path.parts) > 2 or (len(path.parts) == 2 and path.parent.is_dir()):
        raise InputError(f"The {what} folder {text} does not exist. Check the path.")
    return repository(text, revision)


def located(model: Any, revision: str | None = None) -> Any:
    """As `locate`, but a model in memory, or None, is returned as it is."""
    if isinstance(model, str | os.PathLike):
        return locate(model, revision=revision)
    if revision is not None:
        raise _no_revisions("the model is not given by name")
    return model


def _no_revisions(finding: str) -> InputError:
    return InputError(f"--revision is for a model on the Hugging Face hub, but {finding}. Leave it out.")


def repository(name: str, revision: str | None) -> Repository:
    found = Repository(name)
    found.root = _download(found.name, revision, ["config.json", "adapter_config.json"])
    found.commit, found.revision = found.root.name, revision
    return found


def inside(source: str | os.PathLike[str], folder: str) -> str | Path:
    """A folder within a model's own, or with ".." the one around it."""
    if not isinstance(source, Repository):
        return folder_of(source).parent if folder == ".." else folder_of(source) / folder
    if folder == ".." and not source.inner:
        return source
    found = Repository(source.rpartition("/")[0] if folder == ".." else f"{source}/{folder}")
    vars(found).update(vars(source))
    return found


def commit_of(source: object) -> str | None:
    return source.commit if isinstance(source, Repository) else None


def folder_of(source: str | os.PathLike[str], *patterns: str) -> Path:
    """The folder in which to read a model's files. Of a repository, those that match are downloaded first."""
    if not isinstance(source, Repository):
        return Path(os.path.expanduser(source))  # noqa: PTH111
    if patterns:
        # A * also matches slashes, so deeper folders have to be excluded.
        deeper = None if any("/" in pattern for pattern in patterns) else f"{source.inner}*/*"
        _download(source.name, source.commit, [source.inner + pattern for pattern in patterns], deeper)
    return source.root / source.inner


def if_online(*names: str) -> tuple[str, ...]:
    """For files that a model can do without, and that transformers may have left out when it downloaded one."""
    from huggingface_hub import constants

    return () if constants.HF_HUB_OFFLINE else names


def holds(source: str | os.PathLike[str], *names: str) -> bool:
    """Whether a model's folder or repository has all these files."""
    return all(os.path.isfile(folder_of(source, name) / name) for name in names)  # noqa: PTH113, which never raises


def _download(name: str, revision: str | None, patterns: list[str], ignored: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        with quiet():
            options: Any = {"revision": revision, "allow_patterns": patterns, "ignore_patterns": ignored}
            return Path(snapshot_download(name, **options))
    except errors.GatedRepoError as error:
        raise InputError(
            f"{name} is a gated model. Ask for access on its page on the Hugging Face hub, and then log in with "
            "`hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{name} has no revision {revision!r} on the Hugging Face hub. Give a branch, a tag or a commit that "
            "it has, or a folder with the model."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"Cannot load {name}: it is not a folder, and the Hugging Face hub shows no such model. Check the "
            "name. For a private model, log in with `hf auth login` or set HF_TOKEN."
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # Each release of the client has HTTP errors of its own.
        cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
        reason = (str(cause).strip() or type(cause).__name__).splitlines()[0].rstrip(".")
        raise InputError(
            f"Cannot load {name} from the Hugging Face hub: {reason}. Try again, or give a folder with the model."
        ) from error
