"""The LangChain vector store."""

import datetime
import decimal
import enum
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from langchain_core.embeddings import Embeddings
from langchain_tests.integration_tests import VectorStoreIntegrationTests

import shardivf
from shardivf.langchain import ShardIVFVectorStore

VECTORS_BY_TEXT = {
    "east": [1, 0],
    "nearly east": [0.96, 0.28],
    "north-east": [0.6, -0.8],
    "west": [-1, 0],
    "q": [0.99, -0.141],
}
TEXTS = list(VECTORS_BY_TEXT)[:4]


class FixedEmbeddings(Embeddings):
    """Embeds each key of `VECTORS_BY_TEXT` as its fixed unit vector."""

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))

    def embed_query(self, text):
        return VECTORS_BY_TEXT[text]


class TestLangChainStandardSuite(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self, open_index):
        return ShardIVFVectorStore(open_index(metric="cosine"), self.get_embeddings())


@pytest.mark.parametrize("metric", ["cosine", "l2", "ip"])
def test_relevance_is_the_cosine_clamped_to_the_unit_interval(open_index, metric):
    store = ShardIVFVectorStore.from_texts(
        TEXTS, FixedEmbeddings(), index=open_index(metric=metric)
    )
    results = store.similarity_search_with_relevance_scores("east", k=4)
    assert [document.page_content for document, _ in results] == TEXTS
    assert [score for _, score in results] == pytest.approx([1, 0.96, 0.6, 0], abs=1e-6)


async def test_filters_mmr_and_retrievers_work_in_blocking_and_async_calls(open_index):
    metadata = [{"n": n} for n in range(4)]
    store = await ShardIVFVectorStore.afrom_texts(
        TEXTS, FixedEmbeddings(), metadata, ids=TEXTS, index=shardivf.aio(open_index())
    )
    documents = await store.asimilarity_search("east", 2, filter={"n": {"$gt": 1}})
    assert [document.metadata for document in documents] == metadata[2:]
    mmr_retriever = store.as_retriever(
        search_type="mmr", search_kwargs={"k": 2, "filter": {"n": {"$lt": 3}}}
    )
    assert [hit.id for hit in mmr_retriever.invoke("q")] == TEXTS[:3:2]
    assert [hit.id for hit in await mmr_retriever.ainvoke("q")] == TEXTS[:3:2]
    assert [hit.id for hit in store.similarity_search("q", score_threshold=0.3)] == TEXTS[:2]
    store.add_texts(
        ["west"], [{"source": Path("a.txt")}], ids=["new"], replace_where={"n": {"$lt": 2}}
    )
    await store.adelete(filter={"n": 2})
    assert [document.id for document in store.get_by_ids([*TEXTS, "new"])] == ["west", "new"]


def test_reopened_store_keeps_its_documents_and_rejects_invalid_calls(index_directory):
    ShardIVFVectorStore.from_texts(TEXTS, FixedEmbeddings(), index=index_directory).index.close()
    store = ShardIVFVectorStore(index_directory, FixedEmbeddings())
    with store.index:
        assert store.index.metric == "cosine"
        assert store.similarity_search("west", 1)[0].page_content == "west"
        for invalid_call in (
            store.delete,
            lambda: ShardIVFVectorStore.from_texts(
                TEXTS, FixedEmbeddings(), index=store.index, persist_directory="there"
            ),
            lambda: store.add_texts(TEXTS, ids=["one"]),
            lambda: store.similarity_search("west", where={"n": 1}),
        ):
            with pytest.raises(shardivf.InvalidInputError):
                invalid_call()
        assert len(store.index) == 4


def test_numpy_values_in_metadata_are_kept_as_numbers(open_index):
    metadata = {
        "n": np.int64(3),
        "x": np.float32(0.5),
        "ok": np.True_,
        "row": np.arange(2),
        "day": np.datetime64("2020-01-02"),
    }
    store = ShardIVFVectorStore.from_texts(
        ["east"], FixedEmbeddings(), [metadata], index=open_index()
    )
    (document,) = store.similarity_search("east", filter={"n": {"$gt": 2}, "x": 0.5, "ok": True})
    assert document.metadata == {"n": 3, "x": 0.5, "ok": True, "row": [0, 1], "day": "2020-01-02"}


SEARCH_TYPES = ["similarity", "mmr", "similarity_score_threshold"]
Permission = enum.Flag("Permission", ["READ", "WRITE"])


@pytest.fixture
def store(open_index):
    return ShardIVFVectorStore(open_index(metric="cosine"), FixedEmbeddings())


def get_texts(documents):
    return [document.page_content for document in documents]


async def retrieve_texts(store, search_type, **options):
    """Return the texts that a retriever finds, after checking that `ainvoke` agrees."""
    search_kwargs = {"score_threshold": 0.0} if search_type == "similarity_score_threshold" else {}
    retriever = store.as_retriever(search_type=search_type, search_kwargs=search_kwargs)
    texts = get_texts(retriever.invoke("east", **options))
    assert get_texts(await retriever.ainvoke("east", **options)) == texts
    return texts


@pytest.mark.parametrize(
    "value",
    [
        datetime.datetime(2026, 3, 2, 7, tzinfo=datetime.timezone(datetime.timedelta(hours=-5))),
        datetime.date(2026, 3, 2),
        datetime.timedelta(minutes=3),
        decimal.Decimal("19.99"),
        uuid.UUID(int=7),
        Path("a.txt"),
        b"\x00\xff",
        np.float32(0.1),
        float("nan"),
        pd.NaT,
        Permission.READ | Permission.WRITE,
    ],
    ids=lambda value: type(value).__name__,
)
async def test_metadata_value_works_in_every_filter(store, value):
    store.add_texts(["east", "west"], [{"x": value}, {"x": "other"}])
    for where in (
        {"x": value},
        {"$or": [{"x": {"$in": {value}}}]},
        {"$not": {"x": {"$ne": value}}},
    ):
        for search_type in SEARCH_TYPES:
            assert await retrieve_texts(store, search_type, filter=where) == ["east"]
    store.add_texts(["nearly east"], [{"x": value}], replace_where={"x": value})
    assert get_texts(store.similarity_search("east")) == ["nearly east", "west"]
    await store.adelete(filter={"x": value})
    assert get_texts(store.similarity_search("east")) == ["west"]


@pytest.mark.parametrize(
    "id", [0, np.int64(5), 1.5, uuid.UUID(int=7), Path("a.txt"), pa.scalar(3), b"x"], ids=repr
)
async def test_id_works_in_every_method(store, id):
    store.add_texts(["east", "west"], ids=[id, "other"])
    assert (
        get_texts(store.get_by_ids([id]))
        == get_texts(await store.aget_by_ids((id, None)))
        == ["east"]
    )
    for search_type in SEARCH_TYPES:
        assert await retrieve_texts(store, search_type, exclude=[id]) == ["west"]
        for condition in (id, {"$in": [id], "$exists": True}):
            assert await retrieve_texts(store, search_type, filter={"$id": condition}) == ["east"]
    await store.adelete([id])
    assert get_texts(store.similarity_search("east")) == ["west"]


@pytest.mark.parametrize(
    "sequence_type", [tuple, iter, np.array, pd.Series, pd.Index, pl.Series, pa.array]
)
async def test_any_sequence_serves_as_texts_ids_and_metadatas(store, sequence_type):
    metadatas = [{"n": 0}, {"n": 1}]
    ids = await store.aadd_texts(
        sequence_type(TEXTS[:2]), sequence_type(metadatas), ids=sequence_type([0, 1])
    )
    assert ids == ["0", "1"]
    documents = store.get_by_ids(sequence_type([0, 1]))
    assert get_texts(documents) == TEXTS[:2]
    assert [document.metadata for document in documents] == metadatas
    store.delete(sequence_type([0, 1]))
    assert len(store.index) == 0


@pytest.mark.parametrize(
    "empty_id", ["", None, float("nan"), pd.NA, pa.scalar(""), np.str_("")], ids=repr
)
def test_empty_id_is_replaced_by_a_generated_id(store, empty_id):
    ids = store.add_texts(TEXTS[:3], ids=[empty_id, "kept", empty_id])
    assert ids[1] == "kept"
    assert uuid.UUID(ids[0]) != uuid.UUID(ids[2])
    store.delete([empty_id])
    assert get_texts(store.get_by_ids(ids)) == TEXTS[:3]


@pytest.mark.parametrize("search_type", SEARCH_TYPES)
async def test_retriever_ignores_extra_options_but_not_a_misnamed_filter(store, search_type):
    store.add_texts(TEXTS)
    options = {
        "verbose": True,
        "lambda_mult": 1.0,
        "fetch_k": 9,
        "user": "x",
        "where_document": None,
    }
    assert await retrieve_texts(store, search_type, k=2, **options) == TEXTS[:2]
    for name in ("where", "where_document", "filters", "pre_filter", "expr"):
        with pytest.raises(shardivf.InvalidInputError, match="filter="):
            await retrieve_texts(store, search_type, **{name: {"tenant": "x"}})


async def test_score_threshold_under_inner_product_is_a_distance_or_a_relevance(open_index):
    store = ShardIVFVectorStore.from_texts(TEXTS, FixedEmbeddings(), index=open_index(metric="ip"))
    scores = [score for _, score in store.similarity_search_with_score("east")]
    assert scores == pytest.approx([-1, -0.96, -0.6, 1])
    for search_type in ("similarity", "mmr"):
        for max_distance in (None, 5):
            options = {"score_threshold": -0.8, "max_distance": max_distance}
            assert await retrieve_texts(store, search_type, **options) == TEXTS[:2]
    assert (
        await retrieve_texts(store, "similarity_score_threshold", score_threshold=0.8) == TEXTS[:2]
    )


def test_argument_is_not_iterated_by_keys_or_characters(store):
    store.add_texts(["east"], ids=["tenant"])
    calls = [
        ("filter=", lambda: store.delete({"tenant": "x"})),
        ("filter=", lambda: store.delete([{"tenant": "x"}])),
        ("filter=", lambda: store.get_by_ids({"tenant": "x"})),
        ("filter=", lambda: store.add_texts(["west"], ids={"tenant": "x"})),
        ("filter=", lambda: store.similarity_search("east", exclude={"tenant": "x"})),
        ("flat sequence", lambda: store.similarity_search("east", exclude=[("tenant",)])),
        ("2 texts but 1 ids", lambda: store.add_texts(TEXTS[:2], ids="ab")),
        ("no order", lambda: store.add_texts(TEXTS[:2], ids={"a", "b"})),
        ("no order", lambda: store.add_texts(set(TEXTS[:2]), ids=["a", "b"])),
        ("texts must be a list", lambda: store.add_texts("q")),
        ("metadatas must be a list", lambda: store.add_texts(["west"], {"tenant": "x"})),
        ("row 0 of metadatas", lambda: store.add_texts(["west"], ["tenant"])),
    ]
    for message, call in calls:
        with pytest.raises(shardivf.InvalidInputError, match=message):
            call()
    assert get_texts(store.similarity_search("east")) == ["east"]
