from unghost.dictionary.distractors import Dictionary, assemble, from_json, to_json

__all__ = ["Dictionary", "assemble", "from_json", "to_json"]
