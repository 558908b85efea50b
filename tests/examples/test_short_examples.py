import json
import re

import numpy as np

from examples import by_hand, running_sum


def test_the_running_sum_goes_on_across_microbatches_and_calls(simulated, capsys):
    running_sum.main()
    calls = [line.split(" -> ") for line in capsys.readouterr().out.splitlines()]
    numbers = np.concatenate([json.loads(chunk) for chunk, _ in calls])
    sums = np.concatenate([json.loads(result) for _, result in calls])
    assert len(calls) == 3
    assert sums.tolist() == np.cumsum(numbers**2).tolist()


def test_the_graph_built_by_hand_gathers_both_counts(simulated, capsys):
    by_hand.main()
    output = capsys.readouterr().out
    assert "counts = Gather(left_counts, right_counts)" in output
    assert {name: json.loads(row) for name, row in re.findall(r"(\w+): +(\[.*])", output)} == {
        "rows": [1, 2, 5, 0, 5, 7],
        "value": [1, 1, 2, 1, 1, 3],
        "dense": np.bincount([5, 1, 5, 2, 7, 5, 0, 7, 7]).tolist(),
    }
