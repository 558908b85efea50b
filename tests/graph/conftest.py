import pytest

import oarlock as ol


@pytest.fixture
def alone():
    """One simulated device, for the long tables. With nothing to place or send, they run faster."""
    with ol.Simulator(1) as simulator:
        yield simulator
