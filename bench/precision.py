"""How far products in float16 move maps and presence, on trained weights.

    python bench/precision.py PHOTOS [--model NAME] [--all-methods] [--photos 50]

On a CPU, whose own half-precision products are slow, each product is taken as a GPU takes it:
operands and result in half precision, and the sum in float32.
"""

import argparse
from collections.abc import Callable
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import unghost
from subjects import FEW_PROMPTS, SIGLIP
from unghost.attribution.methods import METHODS
from unghost.attribution.views import ViewEncoder
from unghost.data.sources import open_images

SLOW = {"gradcam": 8, "chefercam": 1}  # these get only so many of the most present prompts


class SumsInFloat32(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        products = (F.linear, torch.addmm, F.scaled_dot_product_attention)
        if func not in products or args[0].dtype is torch.float32:
            return func(*args, **(kwargs or {}))
        wide = [each.float() if torch.is_tensor(each) else each for each in args]
        result, out = func(*wide), (kwargs or {}).get("out")
        return result.to(args[0].dtype) if out is None else out.copy_(result)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("source")
    parser.add_argument("--model", default=SIGLIP)
    parser.add_argument("--all-methods", action="store_true")
    parser.add_argument("--photos", type=int, default=50)
    arguments = parser.parse_args()
    explainer = unghost.Explainer.from_pretrained(arguments.model, dtype="float32")
    model = explainer.dual_encoder()
    plans = {
        name: explainer.plan(FEW_PROMPTS, explainer.settings({"method": name}))
        for name in (explainer.methods if arguments.all_methods else ["densecam"])
    }
    layouts, layers = [p.layout for p in plans.values()], max(p.layers for p in plans.values())
    with SumsInFloat32():
        model.allow_half()
    if not model.may_use_half:
        raise SystemExit("This model is kept in float32.")
    full, half = (ViewEncoder(model, layouts, layers, half) for half in (False, True))

    worst = {name: torch.zeros(3) for name in plans}
    photos = list(islice(open_images(arguments.source), arguments.photos))
    with SumsInFloat32() if model.device.type == "cpu" else nullcontext():
        for photo in photos:
            both = [encode([photo.load()]) for encode in (full, half)]
            order = plans["densecam"].apply(both[0]).scores.evidence[0].argsort(descending=True)
            for name, plan in plans.items():
                rows = [order[: SLOW.get(name)].tolist()]
                exact, rounded = (plan.apply(activations, rows).cpu() for activations in both)
                pairs = [(exact.scaled(s), rounded.scaled(s)) for s in ("calibrated", "minmax")]
                pairs.append((exact.scores.presence, rounded.scores.presence))
                moved = torch.stack([(a - b).abs().max() for a, b in pairs])
                worst[name] = worst[name].maximum(moved)

    print(f"{arguments.model}: the largest change on {len(photos)} photos\n")
    print("| Method | Calibrated | Min-max | Presence |\n" + "| --- " * 4 + "|")
    for name, moved in worst.items():
        cells = [f"{value:.4f}" for value in moved]
        print("|", " | ".join([METHODS[name].title, *cells]), "|")


if __name__ == "__main__":
    main()
