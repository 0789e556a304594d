"""Distractor words: four ways to make a dictionary of them, and their cached embeddings."""

from unghost.dictionary.classes import from_classes
from unghost.dictionary.distractors import DictionaryLike as DictionaryLike
from unghost.dictionary.distractors import Distractors as Distractors
from unghost.dictionary.distractors import as_distractors as as_distractors
from unghost.dictionary.llm import from_llm, from_local_model
from unghost.dictionary.loading import load
from unghost.dictionary.mapping import Dictionary
from unghost.dictionary.mapping import from_json as from_json
from unghost.dictionary.mapping import to_json as to_json
from unghost.dictionary.neighbours import from_wordnet
from unghost.dictionary.vocabulary import default_vocabulary

__all__ = [
    "Dictionary",
    "default_vocabulary",
    "from_classes",
    "from_llm",
    "from_local_model",
    "from_wordnet",
    "load",
]
