from types import SimpleNamespace

import pytest

from stream_svc.service import clock


@pytest.fixture
def system(monkeypatch):
    system = SimpleNamespace(elapsed_s=0, step_s=0)
    times = SimpleNamespace(
        time=lambda: 1e9 + system.elapsed_s + system.step_s, monotonic=lambda: system.elapsed_s
    )
    monkeypatch.setattr(clock, "time", times)
    return system


@pytest.mark.parametrize("step_s", [-3600, 3600])
def test_a_step_is_made_up_slowly_and_said_once(system, step_s, caplog):
    steady = clock.SteadyClock()
    steady()
    system.step_s = step_s
    for system.elapsed_s in (10, 20):
        assert steady() - 1e9 == pytest.approx(system.elapsed_s * (1.1 if step_s > 0 else 0.9))
    system.elapsed_s = 36_001
    assert (steady(), steady.offset_s) == (clock.time.time(), 0)
    assert caplog.text.count(f"jumped by {step_s:+} s") == 1


@pytest.mark.parametrize("step_s", [0.5, 10**8])
def test_a_small_step_and_the_first_setting_are_followed_at_once(system, step_s):
    steady = clock.SteadyClock()
    steady()
    system.step_s = step_s
    assert steady() == clock.time.time()
