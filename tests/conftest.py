import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets that FORESAY_TEST_DATA names."""
    folder = os.environ.get("FORESAY_TEST_DATA")
    if not folder:
        pytest.skip("needs the public data sets: set FORESAY_TEST_DATA to their folder")
    return Path(folder).resolve()
