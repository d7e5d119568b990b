"""Where repeated runs and bulk replays happen: in local processes, or on a Dask cluster."""

import os
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TypeVar

from reflight_otel.harness.shared_folders import SharedFolder
from reflight_otel.harness.workers import LocalPool, unpack_result
from reflight_otel.schemas.errors import ReflightError

Item = TypeVar("Item")
Result = TypeVar("Result")


class Pool(Protocol):
    """Runs pickled calls, each under its number."""

    def room(self) -> int:
        """How many calls it can run at once."""

    def share(self, folder: Path) -> SharedFolder: ...

    def submit(self, number: int, call: bytes) -> None: ...

    def take(self, *, wait: bool) -> tuple[int, bytes] | None:
        """One finished call, which is then forgotten."""

    def cancel(self) -> None:
        """Stop every call that has not been taken."""

    def close(self) -> None: ...


class Executor:
    """Calls a function in other processes, one call at a time in each, on its main thread.

    The function must be importable, and items and results must pickle. On a cluster they must
    name no file of the client's: see `share`.
    """

    def __init__(self, pool: Pool, jobs: int) -> None:
        self._pool = pool
        self._jobs = jobs

    def share(self, folder: Path) -> SharedFolder:
        """Put the result in an item; in the function, `.here()` is the folder or a copy of it."""
        return self._pool.share(folder.resolve())

    def map_unordered(
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[tuple[int, Result], None, None]:
        """Each item's position and result, exactly once, as they finish.

        An item is drawn only when there is room for it and the last result has been consumed, so
        a budget can end `items`. A call whose worker dies is made again. Closing the iterator
        interrupts the calls in flight with KeyboardInterrupt. Ctrl-C yields what has finished
        and is then raised, as is an exception of the function.
        """
        waiting, running = enumerate(items), 0
        try:
            while True:
                while running < (self._jobs or self._pool.room()):
                    if (drawn := next(waiting, None)) is None:
                        break
                    self._pool.submit(drawn[0], pickle.dumps((function, drawn[1])))
                    running += 1
                if not running:
                    return
                if finished := self._pool.take(wait=True):
                    running -= 1
                    yield finished[0], unpack_result(finished[1])
        except KeyboardInterrupt:
            while finished := self._pool.take(wait=False):
                yield finished[0], unpack_result(finished[1])
            raise
        finally:
            self._pool.cancel()


@contextmanager
def executor_for(jobs: int, scheduler: str | None) -> Iterator[Executor]:
    """`jobs` calls at once; 0 for one on every core, or on every thread of the cluster."""
    if jobs < 0:
        raise ReflightError(f"cannot run {jobs} jobs at once; give 1 or more")
    pool = _cluster_at(scheduler) if scheduler else LocalPool(_cores())
    try:
        yield Executor(pool, jobs)
    finally:
        pool.close()


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def _cluster_at(address: str) -> Pool:
    try:
        from reflight_otel.harness.cluster import ClusterPool
    except ModuleNotFoundError as error:
        raise ReflightError(
            f"--scheduler needs Dask ({error}): pip install 'reflight-otel[dask]'"
        ) from None
    return ClusterPool(address)
