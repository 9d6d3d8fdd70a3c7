import json

import pytest

from opperf_ml import ConfigError
from opperf_ml.llm.config import read_config
from opperf_ml.llm.hub_cache import cached_model
from tests.llm.configs import DENSE

MODEL_ID = "Maker/Model-2.5B"
REPOSITORY = "models--Maker--Model-2.5B"
VARIABLES = (
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "HF_HOME",
    "XDG_CACHE_HOME",
    "MODELSCOPE_CACHE",
    "VLLM_USE_MODELSCOPE",
)


@pytest.fixture(autouse=True)
def _empty_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in VARIABLES:
        monkeypatch.delenv(variable, raising=False)


def download(folder, **settings):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(DENSE | settings))


@pytest.mark.parametrize(
    ("variable", "folder"),
    [
        ("HF_HUB_CACHE", f"{REPOSITORY}/snapshots/abc"),
        ("HF_HOME", f"hub/{REPOSITORY}/snapshots/abc"),
        ("XDG_CACHE_HOME", f"huggingface/hub/{REPOSITORY}/snapshots/abc"),
        ("HOME", f".cache/huggingface/hub/{REPOSITORY}/snapshots/abc"),
        ("MODELSCOPE_CACHE", "models/Maker/Model-2.5B"),
        ("MODELSCOPE_CACHE", "hub/Maker/Model-2___5B"),
        ("HOME", ".cache/modelscope/hub/models/Maker/Model-2___5B"),
    ],
)
def test_a_model_id_is_found_in_a_local_cache(monkeypatch, tmp_path, variable, folder):
    monkeypatch.setenv(variable, str(tmp_path / "cache"))
    download(tmp_path / "cache" / folder)
    assert read_config(MODEL_ID) == DENSE


def test_the_reference_chooses_among_snapshots(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    for commit in ("aaa", "bbb", "ccc"):
        download(tmp_path / REPOSITORY / "snapshots" / commit, commit=commit)
    with pytest.raises(ConfigError, match="3 snapshots"):
        read_config(MODEL_ID)
    (tmp_path / REPOSITORY / "refs").mkdir()
    (tmp_path / REPOSITORY / "refs/main").write_text("bbb")
    assert read_config(MODEL_ID)["commit"] == "bbb"
    assert cached_model(MODEL_ID, revision="ccc").name == "ccc"


def test_a_model_that_is_not_cached_says_how_to_get_its_config():
    with pytest.raises(ConfigError, match=f"hf download {MODEL_ID}.*modelscope download"):
        read_config(MODEL_ID)


def test_a_thinker_is_opened_with_its_towers():
    towers = {"vision_config": {"depth": 2}, "audio_config": {"d_model": 8}}
    thinker = {"architectures": ["Thinker"], "text_config": {"hidden_size": 64}, **towers}
    config = read_config({"architectures": ["Omni"], "thinker_config": thinker})
    assert config == {"architectures": ["Omni"], "hidden_size": 64, **towers}


def test_the_language_model_is_read_from_llm_config():
    config = read_config({"architectures": ["InternVLChatModel"], "llm_config": DENSE})
    assert config == DENSE
