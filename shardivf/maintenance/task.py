"""The interface between the scheduler and the work that it runs."""

import enum
import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from shardivf.common.thread_pool import ThreadPool


class Priority(enum.IntEnum):
    """A lower value runs first."""

    WRITE_STALL = 0  # Writers wait for the task.
    HIGH = 1  # It runs at full speed in the background.
    LOW = 2  # It is throttled while requests are arriving.
    IDLE = 3  # It runs only when nothing is being written, or for `optimize`.


class TaskContext(NamedTuple):
    """The conditions under which a task would run.

    Attributes:
        is_foreground: Whether a caller is blocked until the task has finished.
        thread_pool: The threads that the task may use.
    """

    priority: Priority
    is_foreground: bool
    thread_pool: ThreadPool


class Task(ABC):
    """One kind of maintenance. Its methods run on the maintenance thread, except as stated."""

    name: ClassVar[str]

    @abstractmethod
    def is_due(self, context: TaskContext) -> bool:
        """Return whether the task should run at `context.priority`.

        After each write, the caller's thread also calls this with `Priority.WRITE_STALL`, without
        a lock. So it must be fast, and must not leave state for `run`.
        """

    @abstractmethod
    def run(self, context: TaskContext) -> None:
        """Do one unit of work. The scheduler calls this again for as long as the task is due."""

    def get_next_check_time(self) -> float:
        """Return when the task may become due without any request, or infinity if it cannot."""
        return math.inf
