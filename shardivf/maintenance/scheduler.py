"""Decides which task runs next, how fast tasks may run, and how long to sleep in between."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from shardivf.common.publisher import Publisher
from shardivf.common.thread_pool import SINGLE_THREAD_POOL, ThreadPool
from shardivf.errors import UnavailableError
from shardivf.ivf.shards.worker_process import WorkerUnavailableError
from shardivf.maintenance.activity import ActivityTracker
from shardivf.maintenance.config import MaintenanceConfig
from shardivf.maintenance.task import Priority, Task, TaskContext

# While tasks are throttled, the scheduler polls this many times as often.
THROTTLED_POLL_FACTOR = 4

_logger = logging.getLogger("shardivf")

# The tasks of each priority, in the order in which they are considered.
type Schedule = Mapping[Priority, Sequence[Task]]


class MaintenanceScheduler:
    """Runs the first due task of the highest priority. It has no thread and never sleeps itself.

    The `run_` methods must all be called from one thread. Any thread may call the others.

    While requests are arriving, the scheduler polls, so that they need not signal it. Once the
    collection is idle and nothing is due, it sleeps until a request or the timer of a task.

    Attributes:
        task_run_counts: How many times a task of each name has completed.
        is_suspended: Whether the last background step found no due task and no timer.
    """

    def __init__(
        self,
        schedule: Schedule,
        activity: ActivityTracker,
        publisher: Publisher,
        thread_pool: ThreadPool,
        config: MaintenanceConfig,
    ) -> None:
        self.task_run_counts = Counter[str]()
        self.is_suspended = False
        self._schedule = schedule
        self._activity = activity
        self._publisher = publisher
        self._thread_pool = thread_pool
        self._config = config
        self._clock = config.clock
        self._pause_end_time = -math.inf
        self._retry_time = -math.inf
        self._throttle_end_time = -math.inf
        # Since when tasks of priority LOW or higher have been due, or None if none is.
        self._backlog_start_time: float | None = None

    @property
    def is_paused(self) -> bool:
        return self._clock() < self._pause_end_time

    def pause_background_tasks(self, seconds: float) -> None:
        self._pause_end_time = max(self._pause_end_time, self._clock() + seconds)

    def resume_background_tasks(self) -> None:
        self._pause_end_time = -math.inf

    def get_backlog_seconds(self) -> float:
        start_time = self._backlog_start_time
        return 0.0 if start_time is None else self._clock() - start_time

    def has_write_stall(self) -> bool:
        """Return whether writers should wait. They do not wait for a task that has just failed."""
        if self._clock() < self._retry_time:
            return False
        context = TaskContext(Priority.WRITE_STALL, False, self._thread_pool)
        return self._find_due_task(context) is not None

    def run_next_task(self, lowest_priority: Priority, is_foreground: bool) -> Priority | None:
        """Run one task and return its priority, or return None if no task is due."""
        self._publisher.raise_if_unavailable()
        for priority in Priority:
            if priority > lowest_priority:
                break
            has_waiting_caller = is_foreground or priority == Priority.WRITE_STALL
            thread_pool = self._thread_pool if has_waiting_caller else SINGLE_THREAD_POOL
            context = TaskContext(priority, is_foreground, thread_pool)
            if task := self._find_due_task(context):
                self._run_task(task, context)
                return priority
        if lowest_priority >= Priority.LOW:
            self._backlog_start_time = None
        return None

    def run_write_stall_tasks(self) -> None:
        """Run tasks until writers have nothing to wait for. An error in a task is raised."""
        while self.run_next_task(Priority.WRITE_STALL, is_foreground=True) is not None:
            pass

    def run_write_stall_tasks_or_defer(self) -> None:
        """Like `run_write_stall_tasks`, but an error schedules a retry and is not raised."""
        try:
            self.run_write_stall_tasks()
        except Exception as error:
            self._schedule_retry(error)

    def run_background_step(self) -> float:
        """Run at most one task, and return the seconds until the next call, or infinity.

        The caller must also call this when the `ActivityTracker` wakes it.
        """
        self.is_suspended = False
        delay_seconds = self._run_background_task()
        self.is_suspended = delay_seconds == math.inf
        return delay_seconds

    def _run_background_task(self) -> float:
        config = self._config
        start_time = self._clock()
        if not config.is_background_enabled or self._publisher.unavailable_reason:
            return math.inf
        if start_time < self._retry_time:
            return self._retry_time - start_time
        if start_time < self._pause_end_time:
            # A pause can end early, and that sends no wake-up.
            return config.poll_interval_seconds

        # The wake-up is requested before anything is examined. Activity before that point is seen
        # below, and any later activity causes another call.
        if self._is_idle_since(self._activity.last_request_time, start_time):
            self._activity.request_wakeup()
        is_idle = self._is_idle_since(self._activity.last_request_time, start_time)
        lowest_priority = self._get_lowest_priority(is_idle, start_time)
        if is_idle:
            next_check_time = self._get_next_check_time(start_time)
        elif lowest_priority == Priority.HIGH:
            next_check_time = start_time + config.poll_interval_seconds / THROTTLED_POLL_FACTOR
        else:
            next_check_time = start_time + config.poll_interval_seconds

        try:
            priority = self.run_next_task(lowest_priority, is_foreground=False)
        except Exception as error:
            return self._schedule_retry(error)
        if priority is None:
            return max(next_check_time - start_time, 0)
        if priority >= Priority.LOW:
            self._start_throttle(start_time)
        return 0

    def _is_idle_since(self, activity_time: float, now: float) -> bool:
        return now >= activity_time + self._config.idle_after_seconds

    def _get_lowest_priority(self, is_idle: bool, now: float) -> Priority:
        if not is_idle and now < self._throttle_end_time:
            return Priority.HIGH
        if self._is_idle_since(self._activity.last_write_time, now):
            return Priority.IDLE
        return Priority.LOW

    def _get_next_check_time(self, now: float) -> float:
        """Return the earliest timer after `now`. The current step covers the earlier ones."""
        check_times = (
            task.get_next_check_time() for tasks in self._schedule.values() for task in tasks
        )
        return min((time for time in check_times if time > now), default=math.inf)

    def _find_due_task(self, context: TaskContext) -> Task | None:
        for task in self._schedule.get(context.priority, ()):
            if task.is_due(context):
                return task
        return None

    def _run_task(self, task: Task, context: TaskContext) -> None:
        if context.priority > Priority.LOW:
            self._backlog_start_time = None
        elif self._backlog_start_time is None:
            self._backlog_start_time = self._clock()
        task.run(context)
        self.task_run_counts[task.name] += 1

    def _start_throttle(self, task_start_time: float) -> None:
        """Delay tasks of low priority, so that they use `busy_cpu_fraction` of the time."""
        elapsed_seconds = self._clock() - task_start_time
        period_seconds = min(
            elapsed_seconds / self._config.busy_cpu_fraction,
            elapsed_seconds + self._config.max_throttle_seconds,
        )
        self._throttle_end_time = task_start_time + period_seconds

    def _schedule_retry(self, error: Exception) -> float:
        """Delay all tasks after one raised `error`, and return the delay in seconds."""
        if isinstance(error, WorkerUnavailableError | UnavailableError):
            delay_seconds = self._config.poll_interval_seconds
        else:
            delay_seconds = self._config.retry_seconds
            _logger.error(
                "maintenance failed and will be retried; the index continues to serve requests",
                exc_info=error,
            )
        self._retry_time = self._clock() + delay_seconds
        return delay_seconds
