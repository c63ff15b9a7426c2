"""Which weights a model's name stands for today."""

import hashlib
from pathlib import Path

from autotune.errors import InputError
from autotune.files import digest


def revision_of(model: str, revision: str | None) -> str:
    """A Hub model's commit, or the digest of a local folder's weights and settings."""
    if Path(model).is_absolute():
        files = sorted(path for path in Path(model).glob("*") if path.suffix in (".safetensors", ".json", ".jinja"))
        return hashlib.sha256("".join(map(digest, files)).encode()).hexdigest()
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json", revision=revision)).parent.name
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot find the model {model!r}: {str(error).strip().splitlines()[0]} "
            "Give a model's name on the Hugging Face Hub, or a folder."
        ) from error
