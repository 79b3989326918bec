"""Finding a checkpoint's files: in a folder, or on the Hugging Face hub."""

import errno
import os
import re
from pathlib import Path

from cysinga._utils.extras import imported

SETTINGS = [
    "config.json", "generation_config.json", "preprocessor_config.json", "modules.json",
    "sentence_bert_config.json", "?_*/config.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "vocab.txt",
    "vocab.json", "merges.txt", "model.safetensors.index.json",
]  # fmt: skip
WEIGHTS = ["model.safetensors", "model-*-of-*.safetensors", "?_*/model.safetensors"]

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_ENDINGS = (".safetensors", ".onnx", ".bin", ".pt", ".pth", ".ckpt", ".json")


def is_hub_name(name: str) -> bool:
    """Whether it has the form of one, and is nothing on this machine."""
    is_path = os.path.exists(name.partition("/")[0]) or name.lower().endswith(_FILE_ENDINGS)
    return not is_path and _NAME.fullmatch(name) is not None


def folder_of(name: str, files: list[str]) -> Path:
    """One that has those of the files that exist. The hub's client keeps what it downloads."""
    if not is_hub_name(name):
        if not (folder := Path(name).expanduser()).exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
        if not folder.is_dir():
            raise NotADirectoryError(
                f"{name}: expected the folder with config.json; cysinga.load opens a saved model"
            )
        return folder
    hub, errors = imported("huggingface_hub", "hub"), imported("huggingface_hub.errors", "hub")

    class Bar(imported("huggingface_hub.utils", "hub").tqdm):  # type: ignore[misc]
        """Files that are here already should show none."""

        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"delay": 0.5, "leave": False})

    try:
        return Path(hub.snapshot_download(name, allow_patterns=files, tqdm_class=Bar))
    except errors.GatedRepoError:
        raise PermissionError(
            f"{name}: it is gated; accept its terms on its page of the hub, and run hf auth login"
        ) from None
    except errors.RepositoryNotFoundError:
        raise FileNotFoundError(
            f"{name}: there is no such folder, and the hub has no public model of that name; check "
            "the spelling, or for a private one run hf auth login"
        ) from None
    except Exception as error:  # the client lets those of its HTTP library through
        cause: BaseException = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(error, OSError) and error.errno:  # a full disk, or the like
            raise
        problem = "cannot be reached" if status is None else f"refuses it with status {status}"
        raise ConnectionError(
            f"{name}: there is no such folder or downloaded model, and the hub {problem} "
            f"({str(cause).strip().partition(chr(10))[0]})"
        ) from None
