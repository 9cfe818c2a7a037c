"""Working on two batches at once, which keeps CPU cores busier than splitting one between them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_QUEUED = 4  # `Executor.map` would hold every batch in memory


def two_at_a_time(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Like `map`, in two workers that each get half of PyTorch's threads."""
    threads, items = torch.get_num_threads(), iter(items)
    first = list(islice(items, 2))
    if threads % 2 or len(first) < 2:  # a core would idle
        yield from map(work, chain(first, items))
        return
    pool = ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(threads // 2,))
    pending: deque[Future[_Result]] = deque()
    try:
        for item in chain(first, items):
            pending.append(pool.submit(work, item))
            if len(pending) == _QUEUED:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # the workers' setting is also the process's default
