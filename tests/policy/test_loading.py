"""Weights and adapters load whole, or are refused before any work is done."""

import shutil

import pytest

from foresay.policy import loading
from foresay.policy.loading import weights_digest
from tests import tiny


@pytest.mark.parametrize("hashed_whole", [2**28, 0])
def test_weights_are_known_by_their_content(tmp_path, monkeypatch, hashed_whole):
    monkeypatch.setattr(loading, "_HASHED_WHOLE", hashed_whole)
    model = tiny.base_model()
    model.save_pretrained(tmp_path / "model")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    shutil.copytree(tmp_path / "model", tmp_path / "moved")
    model.lm_head.weight.data *= 1.01
    model.save_pretrained(tmp_path / "trained")
    first, *same, other = (weights_digest(tmp_path / n) for n in ("model", "sharded", "moved", "trained"))
    assert same == [first, first] and other != first
    assert weights_digest("owner/model") == "owner/model"
