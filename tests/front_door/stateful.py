"""An op whose result tells how often its instance has been called."""

import oarlock as ol


@ol.op(out=lambda x: x, rowwise=True)
class Count:
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return x * self.calls
