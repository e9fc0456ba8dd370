import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.commands"]
WARM = {"warmup.steps": 3, "warmup.episodes": 4, "train.kl": 0.01}

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and their models are tiny
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # some tests use the trainers of TRL directly
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def forget_the_manuals_module():
    """Several of the manual's examples are a `mine.py`, and a test must not get an earlier test's."""
    sys.modules.pop("mine", None)


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets that FORESAY_TEST_DATA names."""
    folder = os.environ.get("FORESAY_TEST_DATA")
    if not folder:
        pytest.skip("needs the public data sets: set FORESAY_TEST_DATA to their folder")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny chat model."""
    from tests import tiny

    folder = tmp_path_factory.mktemp("tiny-model")
    tiny.base_model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_preset(tiny_model, tmp_path_factory):
    """A settings file that trains the tiny model on a toy environment in about a second."""
    path = tmp_path_factory.mktemp("preset") / "tiny.toml"
    path.write_text(f"""
model = {{ name = "{tiny_model}", dtype = "float32", lora_rank = 4, lora_alpha = 8 }}
env = {{ name = "tests.toy:Doors", max_steps = 6 }}
train = {{ iterations = 4, tasks = 4, attempts = 4, learning_rate = 1e-3 }}
confidence = {{ rank = 4, passes = 2, held_out_tasks = 3 }}
test = {{ tasks = 4, attempts = 2 }}
compute = {{ workers = false, batch_episodes = 16 }}
log = {{ checkpoint_every = 1, trackers = [] }}
""")
    return path


@pytest.fixture(scope="session")
def tiny_run(tiny_preset, tmp_path_factory):
    """A finished run, which tests must leave as it is."""
    import foresay

    return foresay.train(tiny_preset, tmp_path_factory.mktemp("runs") / "tiny", WARM).path


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    from tests.encoder import save_encoder

    return save_encoder(tmp_path_factory.mktemp("tiny-encoder"))
