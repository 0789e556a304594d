from unghost.dictionary.vocabulary import as_words

__all__ = ["as_words"]
