"""Which replicas exchange which chunks in an all-reduce."""

from functools import cache

_MOST_PEERS = 8  # in one round; more replicas than that take several


@cache
def rounds(replica: int, replicas: int) -> list[dict[int, range]]:
    """How replicas share out a sum: for each round, the chunks that this one and its peers take.

    They divide the chunks that this one took in the round before, until only its own is left.
    """
    found, span = [], replicas
    while span > 1:
        divisors = [d for d in range(2, span + 1) if span % d == 0]
        part = span // max((d for d in divisors if d <= _MOST_PEERS), default=divisors[0])
        first = replica // span * span
        starts = range(first, first + span, part)
        found.append({start + replica % part: range(start, start + part) for start in starts})
        span = part
    return found
