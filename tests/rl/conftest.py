import pytest

import foresay

WARM = {"warmup.steps": 3, "warmup.episodes": 4, "train.kl": 0.01}


@pytest.fixture(scope="session")
def tiny_run(tiny_preset, tmp_path_factory):
    """A finished run, which tests must leave as it is."""
    return foresay.train(tiny_preset, tmp_path_factory.mktemp("runs") / "tiny", WARM).path
