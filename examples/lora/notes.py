"""Made-up maintenance notes, and their tokens. As a script, it writes each site's file."""

from itertools import product
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 16  # each note is cut or padded to this many
CLASSES = ("ok", "worn", "blocked")
OPENINGS = ("Pump 3:", "Morning round,", "Checked today,", "Night shift says", "As found:", "")
# Each site has its own words for the three states.
WORDS = {
    "north": ("it runs fine", "the bearing is worn out", "the inlet is blocked"),
    "south": ("no problems at all", "the seal is old and cracked", "debris clogs the pipe"),
    "east": ("all is normal", "the shaft is badly eroded", "the filter is plugged with mud"),
}
NEW_WORDS = ("everything works well", "the gasket has worn thin", "leaves obstruct the intake")


def notes(words):
    """Each opening with each state's words, and the states' numbers."""
    pairs = list(product(OPENINGS, range(len(CLASSES))))
    return [f"{opening} {words[at]}." for opening, at in pairs], np.array([at for _, at in pairs])


def tokenise(texts):
    """The model's two inputs, by name."""
    tokenizer = Tokenizer.from_pretrained(MODEL)
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    encoded = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([text.ids for text in encoded]),
        "attention_mask": np.array([text.attention_mask for text in encoded]),
    }


if __name__ == "__main__":
    Path("data").mkdir(exist_ok=True)
    for site, words in WORDS.items():
        texts, states = notes(words)
        np.savez(f"data/{site}.npz", **tokenise(texts), state=states)
