"""Residuals for 4 crops and 5 concepts, against one `generate` call per crop and concept.

    python bench/residuals.py

Both sides give SmolVLM-256M one tile per crop and let it say up to 6 tokens. unghost also forces
an answer that names the concept, which the baseline is spared.
"""

from typing import Any

import skimage.data
import torch
import transformers
from PIL import Image
from torch import Tensor

from timing import machine, medians
from unghost.models.lvlm import LVLM, Answer, Question, wrap_lvlm

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = ["chelsea", "coffee", "astronaut", "rocket"]
CONCEPTS = ["cat", "cup", "person", "rocket", "dog"]
PROMPT = "Does the image contain {c}? If yes, output {c}; otherwise, output No-{c}."
TOKENS = 6


def centre_crop(name: str) -> Image.Image:
    photo = Image.fromarray(getattr(skimage.data, name)())
    width, height = photo.size
    return photo.crop((width // 6, height // 6, 5 * width // 6, 5 * height // 6))


def shared(lvlm: LVLM, crops: list[Image.Image]) -> list[Answer]:
    prefixes = lvlm.look(crops)
    dialogue = lvlm.read([Question(p, PROMPT.format(c=c)) for p in prefixes for c in CONCEPTS])
    dialogue.force([("Yes, the image contains a", c) for _ in prefixes for c in CONCEPTS])
    return dialogue.generate(TOKENS)


def alone(model: Any, processor: Any, crop: Image.Image, concept: str) -> tuple[list[int], Tensor]:
    content = [{"type": "image"}, {"type": "text", "text": PROMPT.format(c=concept)}]
    turns = [{"role": "user", "content": content}]
    prompt = processor.apply_chat_template(turns, add_generation_prompt=True)
    inputs = processor(text=[prompt], images=[crop], do_image_splitting=False, return_tensors="pt")
    seen: list[Tensor] = []
    with model.lm_head.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, -1])):
        output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
    tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
    tokens = [token for token in tokens if token != model.generation_config.eos_token_id]
    return tokens, torch.stack(seen)[: len(tokens)]


def main() -> None:
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    lvlm, crops = wrap_lvlm(model, processor), [centre_crop(name) for name in PHOTOS]

    # The baseline takes a minute, so the answers that are checked are those of the timed calls.
    last: dict[str, Any] = {}
    seconds = medians(
        {
            "unghost": lambda: last.update(ours=shared(lvlm, crops)),
            "generate": lambda: last.update(
                theirs=[alone(model, processor, crop, c) for crop in crops for c in CONCEPTS]
            ),
        },
        rounds=1,
    )
    for answer, (tokens, residuals) in zip(last["ours"], last["theirs"], strict=True):
        assert answer.tokens == tokens, (answer.tokens, tokens)
        torch.testing.assert_close(answer.residuals, residuals, rtol=1e-3, atol=1e-3)

    print(f"{machine()}; {len(crops)} crops, {len(CONCEPTS)} concepts; all answers agree")
    print(
        f"unghost: {seconds['unghost']:.1f} s; one generate call per crop and concept: "
        f"{seconds['generate']:.1f} s, {seconds['generate'] / seconds['unghost']:.1f}x as long"
    )


if __name__ == "__main__":
    main()
