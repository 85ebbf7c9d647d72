"""What a read may see of a collection."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shardivf.common.read_budget import ReadBudget
from shardivf.common.thread_pool import ThreadPool
from shardivf.filtering.cache import FilterCache
from shardivf.ivf.calibration.query_log import QueryLog
from shardivf.ivf.index import IvfIndex
from shardivf.query.plan_cache import PlanCache
from shardivf.storage.row_table import RowTable
from shardivf.storage.settings import Settings

# A read of one request. It may raise `ReadTooLongError` when it charges the budget.
type ReadFunction = Callable[[CollectionView, Any, ReadBudget], Any]
# Runs a read function for a request, with the locking that it needs.
type RunRead = Callable[[ReadFunction, Any], Any]


class CollectionView(NamedTuple):
    """One version of a collection, for reading only.

    The writer creates a new view, with an empty `plan_cache`, whenever it publishes a change. A
    view is therefore valid for as long as its reader holds the read lock.

    A table snapshot view is the exception: its `table` and `filter_cache` are private copies that
    need no lock. Its `ivf_index` must not be searched; `run_on_live_view(read, request)` runs a
    read of the current view under the read lock instead.
    """

    settings: Settings
    table: RowTable
    filter_cache: FilterCache
    ivf_index: IvfIndex | None  # None until the first record is written.
    thread_pool: ThreadPool
    query_log: QueryLog
    plan_cache: PlanCache
    run_on_live_view: RunRead | None = None
