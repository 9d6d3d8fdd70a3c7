"""The latest values of something, such as answers' lengths."""

from bisect import bisect_left, insort
from collections import deque

_REMEMBERED = 512


class Recent:
    """Keeps the latest values in order of size, so that a quantile costs nothing to read."""

    def __init__(self) -> None:
        self._by_age: deque[float] = deque()
        self._by_size: list[float] = []

    def __len__(self) -> int:
        return len(self._by_size)

    def add(self, value: float) -> None:
        self._by_age.append(value)
        insort(self._by_size, value)
        if len(self._by_size) > _REMEMBERED:
            del self._by_size[bisect_left(self._by_size, self._by_age.popleft())]

    def quantile(self, share: float) -> float:
        return self._by_size[int(share * len(self._by_size))]
