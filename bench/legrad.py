"""LeGrad for one image and 80 prompts, against a forward and backward pass per prompt.

    python bench/legrad.py

SigLIP B/16 has its trained weights. CLIP ViT-B/16 has its true architecture and random weights,
which cost the same to run.
"""

from collections.abc import Callable
from typing import Any

import skimage.data
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

import unghost
from subjects import FEW_PROMPTS as PROMPTS
from subjects import SIGLIP, clip_b16
from timing import machine, medians
from unghost.models.runtime import fast_linear_layers

LAYERS = 2


def siglip_by_autograd(model: Any, pixels: Tensor, query: Tensor) -> Tensor:
    vision = model.vision_model
    head, pooler, total = vision.head, vision.head.attention, torch.zeros(196)
    for tokens in vision(pixels, output_hidden_states=True).hidden_states[-LAYERS:]:
        tokens = vision.post_layernorm(tokens[0])
        weights = zip(pooler.in_proj_weight.chunk(3), pooler.in_proj_bias.chunk(3), strict=True)
        q, k, v = (
            F.linear(x, w, b).unflatten(1, (pooler.num_heads, -1)).transpose(0, 1)
            for x, (w, b) in zip((head.probe[0], tokens, tokens), weights, strict=True)
        )
        attention = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1)
        pooled = pooler.out_proj((attention @ v).flatten())
        score = F.cosine_similarity(pooled + head.mlp(head.layernorm(pooled)), query, dim=0)
        total += torch.autograd.grad(score, attention)[0].relu().mean((0, 1))
    return total


def clip_by_autograd(model: Any, pixels: Tensor, query: Tensor) -> Tensor:
    vision, total = model.vision_model, torch.zeros(196)
    output = vision(pixels, output_hidden_states=True, output_attentions=True)
    layers = zip(output.hidden_states[-LAYERS:], output.attentions[-LAYERS:], strict=True)
    for tokens, attention in layers:
        embedding = model.visual_projection(vision.post_layernorm(tokens[0].mean(0)))
        score = F.cosine_similarity(embedding, query, dim=0)
        gradient = torch.autograd.grad(score, attention, retain_graph=True)[0]
        total += gradient.relu().mean((0, 1, 2))[1:]
    return total


def compare(title: str, model: Any, processor: Any, by_autograd: Callable[..., Tensor]) -> None:
    # Like the authors' code, the baseline builds a graph for the last layers only.
    for frozen in (model.vision_model.embeddings, model.vision_model.encoder.layers[:-LAYERS]):
        frozen.requires_grad_(False)
    getattr(model.vision_model, "pre_layrnorm", torch.nn.Identity()).requires_grad_(False)
    explainer = unghost.Explainer.from_model(model, processor)
    image = Image.fromarray(skimage.data.astronaut())
    pixels = torch.tensor(explainer.adapter.preprocess(image, (224, 224)))
    pixels = pixels.permute(2, 0, 1)[None] / 127.5 - 1  # as SigLIP's processor, which both have
    queries = explainer.text_space("a photo of a {}.").embed(PROMPTS)

    ours = explainer.explain(image, PROMPTS, method="legrad", osp=False, scale="raw").grids
    expected = by_autograd(model, pixels, queries[-1]).reshape(14, 14)
    torch.testing.assert_close(ours[-1], expected, rtol=0, atol=1e-3 * expected.max().item())

    def forward() -> None:
        # With the same matrix products as ours, so that only the method's own work is counted.
        with torch.inference_mode(), fast_linear_layers(pixels.device):
            model.get_image_features(pixels)

    seconds = medians(
        {
            "forward": forward,
            "unghost": lambda: explainer.explain(image, PROMPTS, method="legrad"),
        },
        rounds=15,
    )
    slow = medians({"all": lambda: [by_autograd(model, pixels, q) for q in queries]}, rounds=1)
    print(
        f"{title}: {seconds['unghost']:.3f} s = "
        f"{seconds['unghost'] / seconds['forward']:.2f} forward passes of "
        f"{seconds['forward']:.3f} s; a pass per prompt takes {slow['all']:.1f} s, "
        f"{slow['all'] / seconds['unghost']:.1f}x as long"
    )


def main() -> None:
    print(f"{machine()}; {len(PROMPTS)} prompts, OSP and calibration included, text cached")
    processor = transformers.AutoProcessor.from_pretrained(SIGLIP)
    siglip = transformers.AutoModel.from_pretrained(SIGLIP)
    compare("SigLIP B/16", siglip, processor, siglip_by_autograd)
    compare("CLIP ViT-B/16", clip_b16("eager"), processor, clip_by_autograd)


if __name__ == "__main__":
    main()
