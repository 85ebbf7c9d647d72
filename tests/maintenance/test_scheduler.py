"""The scheduler, with fake tasks and a fake clock. No test here starts a thread or sleeps."""

import math

import pytest

from shardivf.common.publisher import Publisher
from shardivf.common.thread_pool import SINGLE_THREAD_POOL
from shardivf.errors import UnavailableError
from shardivf.ivf.shards.worker_process import WorkerUnavailableError
from shardivf.maintenance.activity import ActivityTracker
from shardivf.maintenance.config import MaintenanceConfig
from shardivf.maintenance.scheduler import MaintenanceScheduler
from shardivf.maintenance.task import Priority, Task

FULL_THREAD_POOL = object()
POLL_SECONDS = MaintenanceConfig().poll_interval_seconds


class FakeTask(Task):
    """Due from `due_time` on, until it has run `remaining_runs` times."""

    def __init__(self, harness, name, remaining_runs=1, seconds=0, due_time=-math.inf, error=None):
        self.harness = harness
        self.name = name
        self.remaining_runs = remaining_runs
        self.seconds = seconds
        self.due_time = due_time
        self.error = error
        self.contexts = []

    def is_due(self, context):
        return self.remaining_runs > 0 and self.harness.now >= self.due_time

    def run(self, context):
        self.contexts.append(context)
        if self.error:
            raise self.error
        self.remaining_runs -= 1
        self.harness.now += self.seconds
        self.harness.completed_names.append(self.name)

    def get_next_check_time(self):
        return self.due_time


class Harness:
    def __init__(self, **config_fields):
        self.now = 1000.0
        self.wakeup_count = 0
        self.completed_names = []
        self.schedule = {priority: [] for priority in Priority}
        self.publisher = Publisher()
        self.activity = ActivityTracker(self.get_time, self.count_wakeup)
        config = MaintenanceConfig(clock=self.get_time, **config_fields)
        self.scheduler = MaintenanceScheduler(
            self.schedule, self.activity, self.publisher, FULL_THREAD_POOL, config
        )

    def get_time(self):
        return self.now

    def count_wakeup(self):
        self.wakeup_count += 1

    def add_task(self, priority, name="task", **options):
        task = FakeTask(self, name, **options)
        self.schedule[priority].append(task)
        return task

    def run_due_tasks(self):
        """Run background steps until one returns a delay, and return that delay."""
        while True:
            delay_seconds = self.scheduler.run_background_step()
            if delay_seconds > 0:
                return delay_seconds

    def run_until_suspended(self):
        """Advance the clock through every delay, and return the number of timer wake-ups."""
        for timer_count in range(1000):
            delay_seconds = self.run_due_tasks()
            if delay_seconds == math.inf:
                return timer_count
            self.now += delay_seconds
        raise AssertionError("the scheduler does not go to sleep")


@pytest.fixture
def harness():
    return Harness()


def test_tasks_run_by_priority_and_then_in_schedule_order(harness):
    harness.add_task(Priority.IDLE, "idle")
    harness.add_task(Priority.LOW, "first low", remaining_runs=2)
    harness.add_task(Priority.LOW, "second low")
    harness.add_task(Priority.HIGH, "high")
    harness.add_task(Priority.WRITE_STALL, "stall")
    assert harness.run_due_tasks() == math.inf
    expected_names = ["stall", "high", "first low", "first low", "second low", "idle"]
    assert harness.completed_names == expected_names
    assert harness.scheduler.task_run_counts["first low"] == 2


def test_task_gets_all_threads_only_if_a_caller_waits_for_it(harness):
    stall_task = harness.add_task(Priority.WRITE_STALL)
    low_task = harness.add_task(Priority.LOW)
    harness.run_due_tasks()
    low_task.remaining_runs = 1
    assert harness.scheduler.run_next_task(Priority.IDLE, is_foreground=True) == Priority.LOW
    assert stall_task.contexts == [(Priority.WRITE_STALL, False, FULL_THREAD_POOL)]
    assert low_task.contexts == [
        (Priority.LOW, False, SINGLE_THREAD_POOL),
        (Priority.LOW, True, FULL_THREAD_POOL),
    ]


def test_idle_task_waits_for_writes_to_stop_but_not_for_searches(harness):
    harness.add_task(Priority.IDLE)
    harness.activity.record_write()
    harness.now += 0.9
    assert harness.run_due_tasks() == pytest.approx(POLL_SECONDS)
    assert harness.completed_names == []
    harness.now += 0.2
    harness.activity.record_search()
    harness.run_due_tasks()
    assert harness.completed_names == ["task"]


def test_scheduler_sleeps_indefinitely_once_the_idle_delay_has_passed(harness):
    harness.activity.record_write()
    assert harness.run_until_suspended() <= 11
    assert harness.now == pytest.approx(1001, abs=2 * POLL_SECONDS)
    assert harness.scheduler.is_suspended


@pytest.mark.parametrize(
    "record_activity",
    [
        ActivityTracker.record_search,
        ActivityTracker.record_write,
        lambda activity: activity.record_commit(0),
    ],
    ids=["search", "write", "commit"],
)
def test_activity_wakes_a_sleeping_scheduler_once(harness, record_activity):
    for sleep_count in (1, 2):
        harness.run_until_suspended()
        record_activity(harness.activity)
        record_activity(harness.activity)
        assert harness.wakeup_count == sleep_count


def test_stream_of_searches_sends_one_wakeup(harness):
    harness.run_until_suspended()
    for _ in range(100):
        for _ in range(10):
            harness.activity.record_search()
            harness.now += POLL_SECONDS / 10
        assert harness.run_due_tasks() == pytest.approx(POLL_SECONDS)
    assert harness.wakeup_count == 1


def test_commit_just_after_a_task_was_examined_is_not_lost(harness, monkeypatch):
    task = harness.add_task(Priority.IDLE)

    def commit_after_check(context):
        harness.activity.record_commit(1)
        return False

    monkeypatch.setattr(task, "is_due", commit_after_check)
    assert harness.scheduler.run_background_step() == math.inf
    assert harness.wakeup_count == 1


def test_write_just_before_the_wakeup_request_is_not_lost(harness, monkeypatch):
    request_wakeup = harness.activity.request_wakeup

    def write_and_request_wakeup():
        harness.activity.record_write()
        request_wakeup()

    monkeypatch.setattr(harness.activity, "request_wakeup", write_and_request_wakeup)
    assert harness.scheduler.run_background_step() == pytest.approx(POLL_SECONDS)


def test_interrupted_wakeup_is_sent_again():
    attempts = []

    def wake_scheduler():
        attempts.append(len(attempts))
        if len(attempts) == 1:
            raise KeyboardInterrupt

    activity = ActivityTracker(lambda: 0.0, wake_scheduler)
    activity.request_wakeup()
    with pytest.raises(KeyboardInterrupt):
        activity.record_search()
    activity.record_search()
    activity.record_search()
    assert attempts == [0, 1]


def test_wakeup_does_not_cancel_the_request_that_the_woken_scheduler_makes():
    activity = ActivityTracker(lambda: 0.0, lambda: activity.request_wakeup())
    activity.request_wakeup()
    activity.record_commit(1)
    assert activity.is_wakeup_requested


def test_scheduler_sleeps_until_the_earliest_task_timer(harness):
    harness.add_task(Priority.HIGH, "late", due_time=1500)
    harness.add_task(Priority.LOW, "early", due_time=1020)
    assert harness.run_due_tasks() == 20
    assert harness.run_until_suspended() == 2
    assert harness.completed_names == ["early", "late"]


def test_low_priority_tasks_use_a_fifth_of_the_time_while_searches_arrive(harness):
    harness.add_task(Priority.LOW, remaining_runs=math.inf, seconds=0.25)
    while harness.now < 1100:
        harness.activity.record_search()
        delay_seconds = harness.scheduler.run_background_step()
        harness.now += delay_seconds
    assert 0.25 * len(harness.completed_names) == pytest.approx(20, rel=0.05)


def test_throttle_does_not_delay_high_priority_and_ends_when_searches_stop(harness):
    harness.add_task(Priority.LOW, "low", remaining_runs=2, seconds=10)
    harness.scheduler.run_background_step()
    harness.add_task(Priority.HIGH, "high")
    harness.activity.record_search()
    harness.run_due_tasks()
    assert harness.completed_names == ["low", "high"]
    harness.now += 1
    harness.run_due_tasks()
    assert harness.completed_names == ["low", "high", "low"]


def test_throttle_after_a_long_task_is_limited(harness):
    harness.add_task(Priority.LOW, remaining_runs=2, seconds=100)
    harness.scheduler.run_background_step()
    for seconds, expected_count in ((19, 1), (1, 2)):
        harness.now += seconds
        harness.activity.record_search()
        harness.scheduler.run_background_step()
        assert len(harness.completed_names) == expected_count


@pytest.mark.parametrize(
    ("error", "expected_seconds", "is_logged"),
    [
        (ZeroDivisionError(), 30, True),
        (UnavailableError("no memory"), POLL_SECONDS, False),
        (WorkerUnavailableError("restarting"), POLL_SECONDS, False),
    ],
)
def test_failed_task_is_retried_after_a_delay(harness, caplog, error, expected_seconds, is_logged):
    task = harness.add_task(Priority.HIGH, error=error)
    assert harness.scheduler.run_background_step() == expected_seconds
    assert ("will be retried" in caplog.text) == is_logged
    task.error = None
    harness.now += expected_seconds / 2
    assert harness.scheduler.run_background_step() == pytest.approx(expected_seconds / 2)
    assert harness.completed_names == []
    harness.run_until_suspended()
    assert harness.completed_names == ["task"]


def test_writers_wait_only_for_write_stall_tasks(harness):
    harness.add_task(Priority.HIGH, "high")
    assert not harness.scheduler.has_write_stall()
    harness.add_task(Priority.WRITE_STALL, "stall", remaining_runs=2)
    assert harness.scheduler.has_write_stall()
    harness.scheduler.run_write_stall_tasks()
    assert harness.completed_names == ["stall", "stall"]


def test_writers_do_not_wait_for_a_task_that_has_just_failed(harness):
    harness.add_task(Priority.WRITE_STALL, error=ZeroDivisionError())
    with pytest.raises(ZeroDivisionError):
        harness.scheduler.run_write_stall_tasks()
    harness.scheduler.run_write_stall_tasks_or_defer()
    assert not harness.scheduler.has_write_stall()
    harness.now += 30
    assert harness.scheduler.has_write_stall()


@pytest.mark.parametrize("is_resumed", [False, True])
def test_pause_delays_background_tasks_until_it_expires_or_is_ended(harness, is_resumed):
    harness.add_task(Priority.HIGH)
    harness.scheduler.pause_background_tasks(5)
    harness.now += harness.run_due_tasks()
    assert harness.completed_names == []
    if is_resumed:
        harness.scheduler.resume_background_tasks()
    harness.run_until_suspended()
    assert harness.completed_names == ["task"]
    assert (harness.now < 1005) == is_resumed


def test_backlog_lasts_while_tasks_above_idle_priority_are_due(harness):
    harness.add_task(Priority.HIGH, seconds=2)
    harness.add_task(Priority.LOW, seconds=3)
    harness.add_task(Priority.IDLE, seconds=4)
    backlogs = []
    for _ in range(4):
        harness.scheduler.run_background_step()
        backlogs.append(harness.scheduler.get_backlog_seconds())
    assert backlogs == [2, 5, 0, 0]


def test_unavailable_collection_runs_no_task(harness):
    harness.add_task(Priority.HIGH)
    harness.publisher.mark_failed(MemoryError())
    assert harness.scheduler.run_background_step() == math.inf
    with pytest.raises(UnavailableError):
        harness.scheduler.run_next_task(Priority.IDLE, is_foreground=True)
    assert harness.completed_names == []


def test_disabled_background_leaves_tasks_to_callers():
    harness = Harness(is_background_enabled=False)
    harness.add_task(Priority.WRITE_STALL)
    assert harness.scheduler.run_background_step() == math.inf
    assert harness.scheduler.has_write_stall()
