"""`explain` on one image: each method and model family, for 1, 80 and 1,000 prompts.

    python bench/latency.py [--seconds 12] [--no-diffusion]

SigLIP B/16 has its trained weights. CLIP ViT-B/16 and Stable Diffusion 2 base have their true
vision architectures and random weights, which cost the same to run. The prompts' embeddings are
cached, as they are from a second call on. Settings are the defaults, so OSP is on.

A cell that would take more than --seconds is extended along the line from one prompt through as
many as fit, and marked with ~. Give `--seconds inf` to measure all.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial

import skimage.data
import transformers

import unghost
from subjects import MANY_PROMPTS, SIGLIP, clip_b16, sd2_base
from timing import machine, medians
from unghost.attribution.methods import METHODS
from unghost.models.runtime import choose_device

COUNTS = (1, 80, 1000)


def cells(explain: Callable[[list[str]], object], budget: float) -> Iterator[str]:
    def seconds(count: int) -> float:
        call = partial(explain, MANY_PROMPTS[:count])
        start = time.perf_counter()
        call()
        first = time.perf_counter() - start
        return first if first > 4 else medians({"": call}, rounds=3)[""]

    one = seconds(1)
    yield f"{one:.2f} s"
    most = 2 if one > budget / 2 else 8
    slope = max(seconds(most) - one, 0) / (most - 1)
    for count in COUNTS[1:]:
        # Each step at most quadruples, as a slope from few prompts is mostly noise.
        while one + slope * (more := min(count, 4 * most)) <= budget and most < count:
            most, measured = more, seconds(more)
            slope = max(measured - one, 0) / (most - 1)
        yield f"{measured:.2f} s" if most == count else f"~{one + slope * (count - 1):,.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--seconds", type=float, default=12)
    parser.add_argument("--no-diffusion", action="store_true")
    arguments, image, device = parser.parse_args(), skimage.data.astronaut(), choose_device(None)
    print(f"{machine()}; float32 on {device}\n")
    print("| Model | Method | 1 prompt | 80 prompts | 1,000 prompts |\n" + "| --- " * 5 + "|")

    def row(model: str, method: str, explain: Callable[[list[str]], object]) -> None:
        print("|", " | ".join([model, method, *cells(explain, arguments.seconds)]), "|", flush=True)

    processor = transformers.AutoProcessor.from_pretrained(SIGLIP)
    for model, explainer in (
        ("SigLIP B/16", unghost.Explainer.from_pretrained(SIGLIP, dtype="float32")),
        ("CLIP ViT-B/16", unghost.Explainer.from_model(clip_b16().to(device), processor)),
    ):
        explainer.explain(image, MANY_PROMPTS)
        for name in explainer.methods:
            row(model, METHODS[name].title, partial(explainer.explain, image, method=name))
    if not arguments.no_diffusion:
        explainer = unghost.Explainer.from_model(sd2_base().to(device))
        # On a CPU, the whole vocabulary would be slow to go through this text encoder.
        explain = partial(explainer.explain, image, osp=unghost.OSP(MANY_PROMPTS[-8:]))
        explain(MANY_PROMPTS[:1])
        row("Stable Diffusion 2 base", "DAAM, 8 distractors", explain)


if __name__ == "__main__":
    main()
