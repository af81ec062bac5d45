import pytest

import edgefuse
from tests.helpers import problem, program


@pytest.fixture(scope="session")
def fitted(tmp_path_factory):
    """An artifact of 3 signals by 4 classes that spot-checks a fifth of its actions."""
    config, data = problem(3000)
    artifact = edgefuse.fit(config | {"decision": {"spot_check": 0.2}}, data)
    return artifact.save(tmp_path_factory.mktemp("fitted") / "a.efz")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "audit.db"


@pytest.fixture
def broker(tmp_path):
    from tests.field.mosquitto import Mosquitto

    program("mosquitto")
    with Mosquitto(tmp_path) as running:
        yield running
