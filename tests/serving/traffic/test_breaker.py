from tensorsmith.serving.traffic.breaker import Breaker, Policy


class Guarded:
    def __init__(self):
        self.now, self.changes = 0.0, []
        self.breaker = Breaker(Policy(0.3, 30, 10, 5), lambda: self.now, self.changes.append)

    def call(self, worked, times=1):
        for _ in range(times):
            with self.breaker.trial() as trial:
                trial.worked = worked
        return trial.allowed


def test_it_opens_at_the_threshold_among_the_latest_calls():
    guarded = Guarded()
    guarded.call(False, 2), guarded.call(True, 1000), guarded.call(False, 2), guarded.call(None, 50)
    assert guarded.breaker.state == "closed"
    guarded.call(False)
    assert guarded.changes == ["open"]
    assert not guarded.call(True)


def test_a_few_calls_prove_nothing():
    guarded = Guarded()
    guarded.call(False, 4)
    assert guarded.call(False)
    assert not guarded.call(False)


def test_one_probe_decides_after_the_rest():
    guarded = Guarded()
    early = guarded.breaker.trial()
    guarded.call(False, 5)
    guarded.now = 29.9
    assert not guarded.call(True)
    guarded.now = 30
    assert guarded.call(None), "a probe that proves nothing leaves the next call to probe"
    with guarded.breaker.trial() as probe:
        assert probe.allowed and not guarded.call(True)
        with early:
            early.worked = True
        assert guarded.breaker.state == "half_open"
        probe.worked = False
    guarded.now = 59.9
    assert not guarded.call(True)
    guarded.now = 60
    assert guarded.call(True) and guarded.call(False, 4)
    assert guarded.changes == ["open", "closed"]
