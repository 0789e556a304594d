"""Finds the concepts inside a vision-language chat model, and attributes its answers to them."""

from unghost.concepts.dictionary import ConceptDictionary, load
from unghost.concepts.discovery import discover
from unghost.concepts.evaluation import compare, evaluate
from unghost.concepts.explanation import ConceptExplanation
from unghost.concepts.results import ConceptEvaluation

__all__ = [
    "ConceptDictionary",
    "ConceptEvaluation",
    "ConceptExplanation",
    "compare",
    "discover",
    "evaluate",
    "load",
]
