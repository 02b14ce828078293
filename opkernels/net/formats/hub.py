"""Fetch checkpoints from Hugging Face, whose client caches them and shows download progress."""

import contextlib
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from opkernels._core.errors import ModelError
from opkernels.net.formats import checkpoint

LABELS_FROM = "microsoft/resnet-50"


def folder_of(name: str) -> Path:
    """Return a model's local folder. Only files that are not cached need the network."""
    config = _fetch(name, checkpoint.CONFIG)
    if checkpoint.is_from_transformers(config):
        _fetch(name, checkpoint.PREPROCESSOR)
    return _fetch(name, checkpoint.TENSORS).parent


def imagenet_labels() -> tuple[str, ...]:
    """Return ImageNet's class names for models that lack them, or () if the fetch fails."""
    try:
        return checkpoint.labels_in(_fetch(LABELS_FROM, checkpoint.CONFIG))
    except (OSError, ModelError):
        return ()


def _fetch(name: str, file: str) -> Path:
    with contextlib.suppress(errors.LocalEntryNotFoundError):
        return Path(huggingface_hub.hf_hub_download(name, file, local_files_only=True))
    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name} is no file or folder, nor a model on Hugging Face that you may read"
        ) from error
    except Exception as error:  # The client lets its HTTP library's exceptions through.
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(
            error, errors.LocalEntryNotFoundError
        ):
            raise ModelError(f"{name} on Hugging Face has no {file}") from error
        raise OSError(
            f"{name} is not on this machine, and could not be downloaded ({type(error).__name__})."
            " Connect to the internet, with HF_HUB_OFFLINE unset; or fetch it elsewhere with"
            f" `hf download {name} --local-dir FOLDER`, and give that folder as the model."
        ) from error
