"""Explaining a chat model's answer of ten phrases, against generating it.

    python bench/chat_cost.py [--model NAME] [--rounds 3]

The answer is the model's own, up to the end of its tenth phrase. transformers' `generate` makes it
from the pixels. `explain` starts from the pixels too, so both sides run the vision tower once.
The last row is the worst case: ten different things in as few words as can hold them.
"""

import argparse
from functools import partial

import skimage.data
import transformers
from PIL import Image

import unghost
from timing import machine, medians
from unghost.chat.explainer import DEFAULT_MODEL
from unghost.models.runtime import choose_device

QUESTION, PHRASES = "Describe this image in detail.", 10
LIST = "A woman, a flag, a helmet, a rocket, a dog, a chair, a cup, a bus, a tree and a pizza."


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="Of the SmolVLM family.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    processor = transformers.AutoProcessor.from_pretrained(arguments.model)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        arguments.model, dtype="float32"
    ).to(choose_device(None))
    chat = unghost.ChatExplainer.from_model(model, processor)
    turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(turn, add_generation_prompt=True)

    def generate(image: Image.Image, tokens: int) -> object:
        inputs = processor(text=prompt, images=image, do_image_splitting=False, return_tensors="pt")
        return model.generate(
            **inputs.to(model.device), min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False
        )

    print(machine(), end="\n\n")
    print("| Photo | Tokens | Subjects | Generate | Explain | Ratio | Both in one call | Ratio |")
    print("| --- " * 8 + "|")
    for name, answer in [("astronaut", None), ("coffee", None), ("astronaut", LIST)]:
        image, own = Image.fromarray(getattr(skimage.data, name)()), answer is None
        whole = chat.explain(image, QUESTION, answer=answer, max_tokens=200)
        phrases = whole.phrases[:PHRASES]
        answer = whole.answer[: phrases[PHRASES - 1].end]
        tokens = len(processor.tokenizer.tokenize(f" {answer}"))
        contenders = {
            "generate": partial(generate, image, tokens),
            "explain": partial(chat.explain, image, QUESTION, answer=answer),
        }
        if own:
            contenders["both"] = partial(chat.explain, image, QUESTION, max_tokens=tokens)
        base, *others = medians(contenders, rounds=arguments.rounds).values()
        cells = [name if own else "a list", tokens, len({p.subject for p in phrases})]
        cells += [f"{base:.1f} s", *(f"{time:.1f} s | {time / base:.2f}" for time in others)]
        print("| " + " | ".join(map(str, cells)) + (" |" if own else " | | |"), flush=True)


if __name__ == "__main__":
    main()
