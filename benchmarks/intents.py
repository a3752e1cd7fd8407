"""CLINC150's requests as MiniLM's embeddings, with the ten domains as ten sites.

The data is from Larson et al., "An Evaluation Dataset for Intent Classification and Out-of-Scope
Prediction", EMNLP-IJCNLP 2019, under CC BY 3.0.
"""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from .images import Data

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CACHE = Path("results/clinc150.safetensors")
INTENTS_PER_DOMAIN = 15


def load(folder: Path) -> tuple[Data, Data]:
    """The training set and the test set. The labels are numbered domain by domain."""
    splits = json.loads((folder / "data_full.json").read_text(encoding="utf-8"))
    domains = json.loads((folder / "domains.json").read_text(encoding="utf-8"))
    intents = [intent for domain in domains.values() for intent in domain]
    if not CACHE.exists():
        CACHE.parent.mkdir(parents=True, exist_ok=True)
        texts = {name: [text for text, _ in splits[name]] for name in ("train", "test")}
        save_file({name: embed(texts[name]) for name in texts}, CACHE)
    embeddings = load_file(CACHE)

    def split(name: str) -> Data:
        return embeddings[name], torch.tensor([intents.index(intent) for _, intent in splits[name]])

    return split("train"), split("test")


def by_domain(labels: np.ndarray) -> list[np.ndarray]:
    """Each site's rows."""
    domains = labels // INTENTS_PER_DOMAIN
    return [np.flatnonzero(domains == domain) for domain in np.unique(domains)]


@torch.no_grad()
def embed(texts: list[str]) -> torch.Tensor:
    """Each text's mean token, scaled to length 1, as the encoder was trained to be used."""
    from transformers import AutoModel, AutoTokenizer  # slow, and not needed with the cache

    tokenizer, encoder = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)
    embeddings = torch.empty(len(texts), encoder.config.hidden_size)
    by_length = torch.tensor([len(text) for text in texts]).argsort()  # to pad less
    for rows in by_length.split(128):
        batch = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
        tokens = encoder(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(2)
        embeddings[rows] = torch.nn.functional.normalize(tokens.sum(1))
    return embeddings
