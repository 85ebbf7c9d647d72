"""Example: embed Python's reference manual, search it with a filter, and replace one topic.

    pip install onnxruntime tokenizers huggingface_hub
    python scripts/text_search.py "how do I leave a loop early?"

It downloads all-MiniLM-L6-v2, by Sentence Transformers, in Xenova's ONNX conversion (23 MB).
"""

import sys
import textwrap
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import shardivf

MODEL_NAME = "Xenova/all-MiniLM-L6-v2"
# Longer texts are truncated to this many tokens.
MAX_TOKEN_COUNT = 128
PADDING_TOKEN_ID = 0
# Shorter paragraphs, such as headings, are not indexed.
MIN_CHUNK_WORD_COUNT = 8
TOPIC_NAMES = (
    "break",
    "continue",
    "while",
    "for",
    "try",
    "raise",
    "with",
    "import",
    "lambda",
    "return",
    "yield",
    "assert",
)

tokenizer = Tokenizer.from_pretrained(MODEL_NAME).compile()
model = onnxruntime.InferenceSession(hf_hub_download(MODEL_NAME, "onnx/model_quantized.onnx"))


def embed_text(text: str) -> np.ndarray:
    """Return the mean of the token embeddings of `text`."""
    token_ids = [token for token in tokenizer.encode(text).ids if token != PADDING_TOKEN_ID]
    input_ids = np.array([token_ids[:MAX_TOKEN_COUNT]])
    inputs = {
        "input_ids": input_ids,
        "attention_mask": np.ones_like(input_ids),
        "token_type_ids": np.zeros_like(input_ids),
    }
    # The first output has the shape (1, token count, dim).
    token_embeddings = model.run(None, inputs)[0]
    return token_embeddings[0].mean(axis=0)


def replace_topic(index: shardivf.Index, topic: str, text: str) -> None:
    """Replace the chunks of `topic` atomically, so that no search sees both old and new chunks."""
    paragraphs = [paragraph.split() for paragraph in text.split("\n\n")]
    chunks = [" ".join(words) for words in paragraphs if len(words) >= MIN_CHUNK_WORD_COUNT]
    ids = [f"{topic}/{chunk_index}" for chunk_index in range(len(chunks))]
    vectors = [embed_text(chunk) for chunk in chunks]
    metadata = [{"topic": topic, "text": chunk} for chunk in chunks]
    index.upsert(ids, vectors, metadata, replace_where={"topic": topic})


def print_search_results(
    index: shardivf.Index, title: str, question: str, where: dict[str, object] | None = None
) -> None:
    hits = index.search(embed_text(question), k=3, where=where, with_metadata=True)
    print(f"\n{title}")
    for chunk_id, distance, fields in zip(hits.ids, hits.distances, hits.metadata, strict=True):
        print(f"  {distance:.3f}  {chunk_id:<11} {textwrap.shorten(fields['text'], 90)}")


def main(question: str = "how do I leave a loop early?") -> None:
    with shardivf.open(None, metric="cosine") as index:
        for topic in TOPIC_NAMES:
            replace_topic(index, topic, topics[topic])
        print_search_results(index, f"Among {len(index)} chunks:", question)

        exception_filter: dict[str, object] = {"topic": {"$in": ["try", "raise"]}}
        print_search_results(index, "Only about exceptions:", question, exception_filter)

        replace_topic(index, "break", "To leave a loop early, write break on a line of its own.")
        title = f"After replacing one topic, among {len(index)} chunks:"
        print_search_results(index, title, question)


if __name__ == "__main__":
    main(*sys.argv[1:2])
