"""Distractor words: four ways to make a dictionary of them, and their cached embeddings."""

from unghost.dictionary.distractors import Dictionary, from_classes, load
from unghost.dictionary.distractors import DictionaryLike as DictionaryLike
from unghost.dictionary.distractors import Distractors as Distractors
from unghost.dictionary.distractors import as_distractors as as_distractors
from unghost.dictionary.distractors import assemble as assemble
from unghost.dictionary.distractors import distractors_of as distractors_of
from unghost.dictionary.distractors import from_json as from_json
from unghost.dictionary.distractors import to_json as to_json
from unghost.dictionary.llm import from_llm, from_local_model
from unghost.dictionary.vocabulary import as_words as as_words
from unghost.dictionary.vocabulary import default_vocabulary
from unghost.dictionary.wordnet import from_wordnet

__all__ = [
    "Dictionary",
    "default_vocabulary",
    "from_classes",
    "from_llm",
    "from_local_model",
    "from_wordnet",
    "load",
]
