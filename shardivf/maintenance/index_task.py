"""The base class of the tasks that work on the active index."""

from abc import abstractmethod

from shardivf.ivf.index import IvfIndex
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.maintenance.task import Task, TaskContext

# The vector components that one thread assigns in one step, which takes about ten milliseconds.
STEP_WORDS = 1 << 18
# The range of the rows per thread in one step.
MIN_STEP_ROWS = 512
MAX_STEP_ROWS = 4096
# A step grows with the square of the thread count, up to this many threads.
MAX_STEP_THREAD_COUNT = 8


class IndexTask(Task):
    """A task that is never due while the collection has no index.

    Only the maintenance thread replaces the active index, so it cannot change during `run`.
    """

    def __init__(self, index_set: IvfIndexSet) -> None:
        self._index_set = index_set

    def is_due(self, context: TaskContext) -> bool:
        index = self._index_set.active
        return index is not None and self.is_due_for_index(index, context)

    def run(self, context: TaskContext) -> None:
        index = self._index_set.active
        assert index is not None
        self.run_on_index(index, context)

    @abstractmethod
    def is_due_for_index(self, index: IvfIndex, context: TaskContext) -> bool: ...

    @abstractmethod
    def run_on_index(self, index: IvfIndex, context: TaskContext) -> None: ...


def get_step_row_count(index: IvfIndex, context: TaskContext) -> int:
    """Return about how many rows one step may process while it blocks the writer thread."""
    row_count = min(max(STEP_WORDS // index.space.padded_dim, MIN_STEP_ROWS), MAX_STEP_ROWS)
    return row_count * min(context.thread_pool.thread_count, MAX_STEP_THREAD_COUNT) ** 2
