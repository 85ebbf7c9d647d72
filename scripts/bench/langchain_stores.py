"""Compare the search time of shardivf's LangChain vector store with the FAISS and Chroma stores.

    pip install langchain-community langchain-chroma faiss-cpu
    python scripts/bench/langchain_stores.py minilm-384

Each store has its default settings and 100,000 documents. The timed call is
`similarity_search_by_vector` with k = 10, so embedding is excluded. The runs are interleaved.
A store that is not installed is reported and skipped.
"""

import os
import time
from collections.abc import Callable

import numpy as np
from dataset import Dataset, K, compute_id_recall
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore
from reporting import create_parser, print_header, print_row

import shardivf
from shardivf.langchain import ShardIVFVectorStore

DOCUMENT_COUNT = 100_000
DOCUMENTS_PER_BATCH = 5000
QUERIES_PER_ROUND = 200
ROUND_COUNT = 5

os.environ |= {"ANONYMIZED_TELEMETRY": "False", "LANGSMITH_TRACING": "false"}


def parse_row(text: str) -> int:
    """Return the data set row with which the text of each document begins."""
    return int(text.split()[0])


class PrecomputedEmbeddings(Embeddings):
    """Embeds a document as the record of `dataset` that its text names."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text: str) -> list[float]:
        return self.dataset.train[parse_row(text)].tolist()


def create_faiss_store(embeddings: PrecomputedEmbeddings) -> VectorStore:
    """Return an empty store with the configuration that `FAISS.from_texts` uses."""
    import faiss
    from langchain_community.docstore.in_memory import InMemoryDocstore
    from langchain_community.vectorstores import FAISS

    return FAISS(embeddings, faiss.IndexFlatL2(embeddings.dataset.dim), InMemoryDocstore(), {})


def create_chroma_store(embeddings: PrecomputedEmbeddings) -> VectorStore:
    from langchain_chroma import Chroma

    return Chroma(embeddings.dataset.name, embeddings)


def create_shardivf_store(embeddings: PrecomputedEmbeddings) -> VectorStore:
    return ShardIVFVectorStore(shardivf.open(None, metric=embeddings.dataset.metric), embeddings)


STORE_FACTORIES: dict[str, Callable[[PrecomputedEmbeddings], VectorStore]] = {
    "FAISS": create_faiss_store,
    "Chroma": create_chroma_store,
    "shardivf": create_shardivf_store,
}


def add_documents(store: VectorStore, document_count: int) -> None:
    for start in range(0, document_count, DOCUMENTS_PER_BATCH):
        rows = range(start, min(start + DOCUMENTS_PER_BATCH, document_count))
        texts = [f"{row} {'some words ' * 20}" for row in rows]
        metadata = [{"page": row % 100} for row in rows]
        store.add_texts(texts, metadata, ids=[str(row) for row in rows])


def print_report(dataset: Dataset) -> None:
    records = dataset.train[:DOCUMENT_COUNT]
    stores = {}
    for name, create_store in STORE_FACTORIES.items():
        try:
            store = create_store(PrecomputedEmbeddings(dataset))
            add_documents(store, len(records))
        except ImportError as error:
            print(f"{name} is skipped: {error}")
        else:
            stores[name] = store

    queries = dataset.test[: QUERIES_PER_ROUND * ROUND_COUNT]
    scores = (records**2).sum(axis=1) / 2 - queries @ records.T
    true_rows = np.argpartition(scores, K, axis=1)[:, :K]
    seconds_per_query: dict[str, list[float]] = {name: [] for name in stores}
    results: dict[str, list[list[Document]]] = {name: [] for name in stores}
    for batch in np.split(queries, ROUND_COUNT):
        for name, store in stores.items():
            start_time = time.perf_counter()
            for query in batch.tolist():
                results[name].append(store.similarity_search_by_vector(query, K))
            seconds_per_query[name].append((time.perf_counter() - start_time) / QUERIES_PER_ROUND)

    for name in stores:
        rows = [[parse_row(document.page_content) for document in hits] for hits in results[name]]
        speedups = np.divide(seconds_per_query[name], seconds_per_query["shardivf"])
        print_row(
            dataset.name,
            name,
            f"{compute_id_recall(np.array(rows), true_rows):.3f}",
            f"{1000 * np.median(seconds_per_query[name]):.2f} ms",
            f"{np.median(speedups):.1f}x",
        )


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    print_header("Set", "Store", "Recall@10", "A search", "shardivf's speed against it")
    for dataset in map(Dataset, arguments.sets):
        print_report(dataset)


if __name__ == "__main__":
    main()
