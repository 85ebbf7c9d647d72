"""A LangChain vector store."""

import os
import re
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from shardivf.client.factory import contains_index, open
from shardivf.client.handles import Handle, Index
from shardivf.common.optional_imports import import_optional
from shardivf.errors import InvalidInputError
from shardivf.model.filter_validation import is_operand_list
from shardivf.model.filters import ID_FIELD
from shardivf.model.formatting import format_value
from shardivf.model.ids import validate_id_collection
from shardivf.model.limits import MAX_FILTER_DEPTH, MAX_FILTER_VALUE_COUNT
from shardivf.model.validation import validate_float
from shardivf.model.values import (
    coerce_to_json,
    convert_value,
    is_arrow_scalar,
    is_column,
    is_missing,
    is_table,
    list_elements,
)

if not TYPE_CHECKING:
    import_optional("langchain_core")
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore

Filter = dict[str, Any] | None

# The metadata field that stores a document's text.
TEXT_FIELD = "$text"
# The keyword arguments of a search that are passed on to `Index.search`.
_SEARCH_OPTION_NAMES = ("recall", "nprobe", "probe_radius", "exact", "max_distance", "exclude")
# Matches other stores' names for a filter: where, where_document, filters, pre_filter, expr.
_FILTER_OPTION_REGEX = re.compile(r"(^|_)(where|filters?|expr)(_|$)")
# The offset and scale that convert a distance between unit vectors to their cosine, by metric.
_RELEVANCE_COEFFICIENTS = {"cosine": (1.0, 1.0), "l2": (1.0, 0.5), "ip": (0.0, 1.0)}


class ShardIVFVectorStore(VectorStore):
    """A LangChain vector store that keeps its documents in a shardivf index.

    Scores are the index's distances, so lower is nearer. `filter` has the syntax of `where`, and
    searches also accept the probing options of `Index.search`. The asynchronous methods are
    inherited, and run the blocking ones in a thread.

    Args:
        index: A handle, an index directory, or None for a temporary index. A new index uses the
            cosine metric.
        embedding: The model that embeds documents and queries.

    Raises:
        InvalidInputError: The index has integer ids.
    """

    def __init__(
        self, index: Handle | str | os.PathLike[str] | None, embedding: Embeddings
    ) -> None:
        if not isinstance(index, Handle):
            is_existing_index = bool(index and contains_index(index))
            index = open(index, metric=None if is_existing_index else "cosine")
        self.index = index if isinstance(index, Index) else Index(index._transport)
        self._embedding = embedding
        if self.index.stats().has_string_ids is False:
            raise InvalidInputError("documents have string ids, but this index's ids are integers")

    @property
    def embeddings(self) -> Embeddings:
        return self._embedding

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        index: Handle | str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Create a store on `index`, and pass the remaining arguments to `add_texts`."""
        store = cls(index, embedding)
        store.add_texts(texts, metadatas, ids=ids, **kwargs)
        return store

    def add_texts(
        self,
        texts: Iterable[str],
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: Sequence[Any] | None = None,
        replace_where: Filter = None,
        batch_size: int | None = None,
        **unknown_options: Any,
    ) -> list[str]:
        """Embed `texts`, and add them as documents or replace the documents with the same ids.

        Args:
            texts: The documents' texts.
            metadatas: A dict for each text.
            ids: An id for each text. A missing or empty id is replaced by a random UUID.
            replace_where: A filter. The other documents that match it are deleted in the same
                atomic batch.
            batch_size: Ignored, because the index splits a call itself. LangChain's indexing API
                passes it.

        Returns:
            The documents' ids.

        Raises:
            InvalidInputError: An argument is invalid or unknown. Nothing was written.
        """
        if unknown_options:
            raise InvalidInputError(
                f"{', '.join(unknown_options)} is an option of another store; "
                "this store takes its location as index="
            )
        if isinstance(texts, str | Mapping) or is_table(texts):
            raise InvalidInputError(f"texts must be a list of strings, not {format_value(texts)}")
        text_list = [convert_value(text) for text in list_elements(texts)]
        if _is_unordered(ids):
            raise InvalidInputError("a set has no order to match the texts; pass the ids as a list")
        if _is_unordered(texts) and (ids is not None or metadatas is not None):
            raise InvalidInputError(
                "a set has no order to match ids and metadatas; pass the texts as a list"
            )
        optional_ids = _match_text_count(_convert_ids(ids, "ids"), "ids", len(text_list))
        document_ids = [id or str(uuid.uuid4()) for id in optional_ids]
        rows = _match_text_count(_convert_metadatas(metadatas), "metadatas", len(text_list))
        metadata = [
            (row or {}) | {TEXT_FIELD: text} for text, row in zip(text_list, rows, strict=True)
        ]
        vectors = self._embedding.embed_documents(text_list) if text_list else []
        self.index.upsert(document_ids, vectors, metadata, _convert_filter(replace_where))
        return document_ids

    def delete(self, ids: Sequence[Any] | None = None, *, filter: Filter = None) -> bool:  # type: ignore[override]
        """Delete documents by id or by filter, and return True. With both, both must match.

        Raises:
            InvalidInputError: Both arguments are None, or one is invalid. Nothing was deleted.
        """
        lookup_ids = None if ids is None else _convert_lookup_ids(ids, "ids")
        self.index.delete(lookup_ids, where=_convert_filter(filter))
        return True

    def get_by_ids(self, ids: Sequence[Any], /) -> list[Document]:
        records = self.index.get(_convert_lookup_ids(ids, "ids"), with_vectors=False)
        return list(map(_create_document, records.ids.tolist(), records.metadata, strict=True))

    def similarity_search_with_score_by_vector(
        self, embedding: list[float], k: int = 4, filter: Filter = None, **options: Any
    ) -> list[tuple[Document, float]]:
        """Return the `k` nearest documents to `embedding` that match `filter`, with distances."""
        search_options = _select_search_options(options)
        hits = self.index.search(
            embedding, k, where=_convert_filter(filter), with_metadata=True, **search_options
        )
        documents = map(_create_document, hits.ids.tolist(), hits.metadata, strict=True)
        return list(zip(documents, hits.distances.tolist(), strict=True))

    def similarity_search_with_score(
        self, query: str, k: int = 4, filter: Filter = None, **options: Any
    ) -> list[tuple[Document, float]]:
        embedding = self._embedding.embed_query(query)
        return self.similarity_search_with_score_by_vector(embedding, k, filter, **options)

    def similarity_search_by_vector(
        self, embedding: list[float], k: int = 4, filter: Filter = None, **options: Any
    ) -> list[Document]:
        results = self.similarity_search_with_score_by_vector(embedding, k, filter, **options)
        return [document for document, _ in results]

    def similarity_search(
        self, query: str, k: int = 4, filter: Filter = None, **options: Any
    ) -> list[Document]:
        embedding = self._embedding.embed_query(query)
        return self.similarity_search_by_vector(embedding, k, filter, **options)

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        """Return a function from distance to relevance, which is clamped to [0, 1].

        For unit vectors, the relevance is their cosine under every metric.
        """
        offset, scale = _RELEVANCE_COEFFICIENTS[self.index.metric]
        return lambda distance: min(max(offset - scale * distance, 0.0), 1.0)

    def max_marginal_relevance_search_by_vector(
        self,
        embedding: list[float],
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        **options: Any,
    ) -> list[Document]:
        from langchain_core.vectorstores.utils import maximal_marginal_relevance

        candidates = self.similarity_search_by_vector(embedding, max(k, fetch_k), **options)
        records = self.index.get([str(document.id) for document in candidates])
        selected_rows = maximal_marginal_relevance(
            np.asarray(embedding), np.asarray(records.vectors).tolist(), lambda_mult, k
        )
        return [_create_document(records.ids[row], records.metadata[row]) for row in selected_rows]

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: Any
    ) -> list[Document]:
        embedding = self._embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(
            embedding, k, fetch_k, lambda_mult, **options
        )


def _create_document(id: Any, metadata: dict[str, Any]) -> Document:
    """Return a record as a document. This removes the text from `metadata`."""
    return Document(metadata.pop(TEXT_FIELD, ""), id=str(id), metadata=metadata)


def _is_unordered(values: Any) -> bool:
    return isinstance(values, set | frozenset) and len(values) > 1


def _match_text_count(values: list[Any], name: str, text_count: int) -> list[Any]:
    """Return one value for each text. An empty list stands for None in every row."""
    if values and len(values) != text_count:
        raise InvalidInputError(f"there are {text_count:,} texts but {len(values):,} {name}")
    return values or [None] * text_count


def _convert_metadatas(metadatas: Any) -> list[dict[str, Any] | None]:
    if is_missing(metadatas):
        return []
    if isinstance(metadatas, str | Mapping) or is_table(metadatas) or not np.iterable(metadatas):
        raise InvalidInputError(
            f"metadatas must be a list with a dict for each text, not {format_value(metadatas)}"
        )
    rows = [coerce_to_json(row) for row in list_elements(metadatas)]
    for row_index, row in enumerate(rows):
        if row is not None and not isinstance(row, dict):
            raise InvalidInputError(
                f"row {row_index} of metadatas must be a dict, not {format_value(row)}"
            )
    return rows


def _convert_id(id: Any, name: str) -> str | None:
    """Return the text of `id`, or None for a missing value or NaN."""
    if is_arrow_scalar(id) or isinstance(id, os.PathLike):
        id = convert_value(id)
    validate_id_collection(id, f"an element of {name}")
    if isinstance(id, list | tuple | set | frozenset) or is_column(id):
        raise InvalidInputError(
            f"{name} must be a flat sequence, but it contains {format_value(id)}"
        )
    return None if coerce_to_json(id) is None else str(id)


def _convert_ids(ids: Any, name: str) -> list[str | None]:
    """Return the text of one id or of each of several. None gives an empty list."""
    if is_missing(ids):
        return []
    validate_id_collection(ids, name)
    is_single_id = isinstance(ids, str | bytes | bytearray) or not np.iterable(ids)
    id_list = [ids] if is_single_id else list_elements(ids)
    return [_convert_id(id, name) for id in id_list]


def _convert_lookup_ids(ids: Any, name: str) -> list[str]:
    """Return the ids to look up. A missing id is omitted, because it identifies no document."""
    return [id for id in _convert_ids(ids, name) if id is not None]


def _convert_filter(
    where: Any, is_id_condition: bool = False, remaining_depth: int = 2 * MAX_FILTER_DEPTH
) -> Any:
    """Convert a filter's operands as `add_texts` converts metadata and ids.

    Anything malformed or beyond a limit is returned unchanged, for the index to reject.
    """
    if not isinstance(where, Mapping) or remaining_depth == 0:
        return where
    converted: dict[str, Any] = {}
    for key, value in where.items():
        name = str(convert_value(key))
        is_id_operand = name == ID_FIELD or (is_id_condition and name != "$exists")
        if name in ("$and", "$or") and isinstance(value, list | tuple):
            converted[name] = [
                _convert_filter(clause, False, remaining_depth - 1) for clause in value
            ]
        elif name in ("$in", "$nin"):
            converted[name] = _convert_operands(value, is_id_operand)
        elif isinstance(value, Mapping) and not is_missing(value):
            converted[name] = _convert_filter(value, is_id_operand, remaining_depth - 1)
        else:
            converted[name] = _convert_operand(value, is_id_operand)
    return converted


def _convert_operands(values: Any, is_id: bool) -> Any:
    if not is_operand_list(values) or len(values) > MAX_FILTER_VALUE_COUNT:
        return values
    return [_convert_operand(value, is_id) for value in list_elements(values)]


def _convert_operand(value: Any, is_id: bool) -> Any:
    return _convert_id(value, ID_FIELD) if is_id else coerce_to_json(value)


def _select_search_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options of `Index.search` among the keyword arguments of a search.

    A retriever forwards all its keyword arguments, so the others are ignored. A filter under
    another name raises instead, because ignoring it would return documents that do not match.
    """
    for name, value in options.items():
        if value is not None and _FILTER_OPTION_REGEX.search(name):
            raise InvalidInputError(
                f"{name} is not an option of this store; pass the filter as filter="
            )
    selected = {
        name: options[name] for name in _SEARCH_OPTION_NAMES if options.get(name) is not None
    }
    if "exclude" in selected:
        selected["exclude"] = _convert_lookup_ids(selected["exclude"], "exclude")
    if options.get("score_threshold") is not None:
        threshold = validate_float("score_threshold", options["score_threshold"])
        max_distance = validate_float("max_distance", selected.get("max_distance", threshold))
        selected["max_distance"] = min(threshold, max_distance)
    return selected
