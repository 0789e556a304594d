"""Between text and tokens: the chat template, and how tokens read."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from unghost._utils.errors import UnghostError
from unghost._utils.loops import shared_length


class ChatText:
    def __init__(self, name: str, processor: Any, after_image: str) -> None:
        if not processor.chat_template:
            raise UnghostError(f"{name} has no chat template: choose an instruction-tuned model.")
        self._processor, self._tokenizer = processor, processor.tokenizer
        self._image, self._after_image = str(processor.image_token), after_image
        self.image_id: int = self._tokenizer.convert_tokens_to_ids(self._image)
        added = self._tokenizer.added_tokens_decoder
        self._special = {i for i, token in added.items() if token.special}
        self._special |= {*self._tokenizer.all_special_ids, self.image_id}
        spellings = self._tokenizer.convert_ids_to_tokens(sorted(self._special))
        self._reserved = re.compile("|".join(map(re.escape, spellings)))
        # Decoded on its own, a SentencePiece token loses its leading space.
        self._anchor = self._encode("a")

        before, image, _ = self.prompt("QUESTION", image=True).partition(self._image)
        if not image or "QUESTION" in before:
            raise UnghostError(f"The chat template of {name} must put the image before the text.")
        turns = [_turn("user", "QUESTION"), _turn("assistant", "REPLY")]
        before, _, after = processor.apply_chat_template(turns, tokenize=False).partition("REPLY")
        self._gap = " " if before.endswith(" ") else ""
        closing = [token for token in self._encode(after) if token in self._special]
        self.ends = {*closing[:1], self._tokenizer.eos_token_id} - {None}

    def prompt(self, text: str, *, image: bool) -> str:
        turn = _turn("user", self._plain(text))
        if image:
            turn["content"].insert(0, {"type": "image"})
        return self._processor.apply_chat_template(
            [turn], tokenize=False, add_generation_prompt=True
        )

    def lacks_start(self, prompt: str) -> bool:
        """Some templates write the start token, and others leave it to the tokenizer."""
        start = self._tokenizer.bos_token
        return not (start and prompt.startswith(start))

    def tokens(self, prompt: str, *reply: str) -> list[int]:
        """The tokens that follow the image, if any, with the parts of a reply joined by spaces."""
        if said := " ".join(filter(None, (self._plain(part).strip() for part in reply))):
            prompt += ("" if prompt[-1].isspace() else self._gap) + said
        _, image, rest = prompt.partition(self._image)
        if not image:
            return self._encode(prompt, self.lacks_start(prompt))
        # With the image token in front, the rest is not taken for the start of a text.
        ids = self._encode(image + self._after_image + rest)
        return ids[ids.index(self.image_id) + 1 :]

    def decode(self, tokens: Sequence[int]) -> str:
        ids = self._anchor + [token for token in tokens if token not in self._special]
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False).partition("a")[2]

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text. A character of several tokens goes to the one that completes it."""
        text = self.decode(tokens)
        ends = (shared_length(self.decode(tokens[:n]), text) for n in range(len(tokens) + 1))
        return [text[start:end] for start, end in pairwise(accumulate(ends, max))]

    def _encode(self, text: str, add_start: bool = False) -> list[int]:
        return self._tokenizer(text, add_special_tokens=add_start, verbose=False)["input_ids"]

    def _plain(self, text: str) -> str:
        if not isinstance(text, str):
            raise UnghostError(f"A chat model reads text, not {type(text).__name__}.")
        if found := self._reserved.search(text):
            raise UnghostError(f"{found[0]!r} is a control token of this model: remove it.")
        if found := re.search("[\ud800-\udfff]", text):
            raise UnghostError(f"{found[0]!r} is not a character: give the text as UTF-8.")
        return text


def _turn(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "text", "text": text}]}
