"""Finding a model id, such as Qwen/Qwen3-32B, among the downloads of Hugging Face or ModelScope.

Only local folders are read. Nothing is ever downloaded.
"""

import os
import re
from pathlib import Path

from opperf_ml.core.errors import ConfigError

CONFIG_FILE = "config.json"
_MODEL_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}")
_MODELSCOPE_LAYOUTS = ("models", "", "hub/models", "hub")  # The newest comes first.


def is_model_id(name: str) -> bool:
    return bool(_MODEL_ID.fullmatch(name)) and not name.endswith(".json")


def cached_model(model_id: str, revision: str = "main") -> Path:
    """The folder of a downloaded model. ModelScope's cache comes first where vLLM would use it."""
    finders = [lambda: _in_hugging_face(model_id, revision), lambda: _in_modelscope(model_id)]
    if os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
        finders.reverse()
    for find in finders:
        if folder := find():
            return folder
    raise ConfigError(
        f"{model_id} is neither a file, nor a folder, nor a model in {_hugging_face_cache()} or"
        f" {_modelscope_cache()}; give the path of its {CONFIG_FILE}, or fetch that without the"
        f" weights: hf download {model_id} --include '*.json', or modelscope download"
        f" {model_id} --include '*.json'"
    )


def _in_hugging_face(model_id: str, revision: str) -> Path | None:
    repository = _hugging_face_cache() / f"models--{model_id.replace('/', '--')}"
    snapshots = {
        config.parent.name: config.parent
        for config in sorted(repository.glob(f"snapshots/*/{CONFIG_FILE}"))
    }
    commit = _commit_of(repository, revision)
    if commit in snapshots:
        return snapshots[commit]
    if revision != "main" or not snapshots:
        return None
    if len(snapshots) > 1:  # Downloads by commit leave no reference to say which is current.
        raise ConfigError(
            f"{model_id} has {len(snapshots)} snapshots, and none is marked as main;"
            f" give the path of one in {repository / 'snapshots'}"
        )
    return next(iter(snapshots.values()))


def _commit_of(repository: Path, revision: str) -> str:
    try:
        return (repository / "refs" / revision).read_text(encoding="utf-8").strip()
    except (OSError, ValueError):  # It is no branch or tag, so it may be a commit itself.
        return revision


def _in_modelscope(model_id: str) -> Path | None:
    owner, _, name = model_id.rpartition("/")
    for layout in _MODELSCOPE_LAYOUTS:
        for spelling in (name, name.replace(".", "___")):
            folder = _modelscope_cache() / layout / owner / spelling
            if os.path.isfile(folder / CONFIG_FILE):
                return folder
    return None


def _hugging_face_cache() -> Path:
    user_cache = _folder_in("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    home = _folder_in("HF_HOME") or user_cache / "huggingface"
    return _folder_in("HF_HUB_CACHE") or _folder_in("HUGGINGFACE_HUB_CACHE") or home / "hub"


def _modelscope_cache() -> Path:
    return _folder_in("MODELSCOPE_CACHE") or Path("~/.cache/modelscope").expanduser()


def _folder_in(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(os.path.expanduser(value)) if value else None
