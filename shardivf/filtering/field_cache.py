"""A size-bounded cache of the field indexes that filters have used."""

from collections import OrderedDict
from collections.abc import Iterable

from shardivf.common.read_budget import ReadBudget
from shardivf.filtering.field_index import FieldIndex
from shardivf.storage.row_table import RowTable

# The capacity for field indexes in an empty index.
MIN_CAPACITY_BYTES = 64 << 20
# Each live record adds this much capacity, which is enough for about 25 fields with their postings.
CAPACITY_BYTES_PER_RECORD = 512


class FieldCache:
    """Field indexes by field name. It is not thread-safe.

    Only `evict_fields` evicts, and it never evicts a field that was used since the previous
    `evict_fields`.

    Attributes:
        nbytes: The size of the field indexes at the last `evict_fields`.
    """

    def __init__(self, table: RowTable) -> None:
        self.nbytes = 0
        self._table = table
        self._fields: OrderedDict[str, FieldIndex] = OrderedDict()  # The most recent is last.
        self._bytes_by_name: dict[str, int] = {}
        self._used_names: set[str] = set()

    def get_field(self, name: str, budget: ReadBudget) -> FieldIndex:
        """Return the index of the field `name`, up to date with the table.

        This builds the field index if it is not cached, which reads every record's metadata. It
        raises `ReadTooLongError` if building or updating would exceed `budget`.
        """
        self._used_names.add(name)
        if name in self._fields:
            self._fields.move_to_end(name)
        else:
            self._fields[name] = FieldIndex(self._table, name)
        field = self._fields[name]
        field.apply_changes(budget)
        return field

    def evict_fields(self) -> None:
        """Evict the least recently used fields down to the capacity. Call it after each filter."""
        if not self._used_names:
            return
        used_names = self._used_names
        self._used_names = set()
        for name in used_names & self._fields.keys():
            size_bytes = self._fields[name].nbytes
            self.nbytes += size_bytes - self._bytes_by_name.get(name, 0)
            self._bytes_by_name[name] = size_bytes
        capacity_bytes = MIN_CAPACITY_BYTES + CAPACITY_BYTES_PER_RECORD * self._table.row_count
        while self.nbytes > capacity_bytes and len(self._fields) > len(used_names):
            name, _ = self._fields.popitem(last=False)
            self.nbytes -= self._bytes_by_name.pop(name, 0)

    def copy_for_table(self, table: RowTable, names: Iterable[str]) -> FieldCache:
        """Return an independent cache with these fields, for a `table` with the same contents."""
        copied = FieldCache(table)
        for name in names:
            if name in self._fields:
                copied._fields[name] = self._fields[name].copy_for_table(table)
        return copied

    def merge_copy(self, copied: FieldCache) -> None:
        """Take the fields of a cache from `copy_for_table`, unless this cache has newer ones.

        `copied` must not be used again.
        """
        for name, field in copied._fields.items():
            cached = self._fields.get(name)
            if cached is None or cached.change_log_position <= field.change_log_position:
                field.table = self._table
                self._fields[name] = field
            self._fields.move_to_end(name)
            self._used_names.add(name)
        self.evict_fields()
