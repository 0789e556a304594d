"""Attaches recordings to a user's pipeline, for as long as a context lasts."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.models.diffusion.adapter import Diffusion
from unghost.models.diffusion.processor import (
    Layer,
    cross_attention_layers,
    installed,
    require_no_mask,
)
from unghost.models.diffusion.queries import KeyProjection
from unghost.models.diffusion.recording import Recording
from unghost.models.diffusion.text import Text


class Watcher:
    def __init__(
        self, model: Diffusion, distractors: Mapping[str, Sequence[str]], projection: KeyProjection
    ) -> None:
        self.recordings: list[Recording] = []
        self._model, self._distractors, self._projection = model, distractors, projection
        self._request: dict[str, Any] | None = None  # encode_prompt's arguments, until a UNet pass

    @contextmanager
    def attached(self, steer: bool) -> Iterator[None]:
        pipeline = self._model.pipeline
        if hasattr(pipeline.unet, "_orig_mod"):
            raise UnghostError("A compiled UNet cannot be traced: trace it before torch.compile.")
        layers = cross_attention_layers(pipeline.unet)
        with ExitStack() as undo:
            undo.enter_context(_overheard(pipeline, "encode_prompt", self._on_prompt))
            undo.enter_context(
                pipeline.unet.register_forward_pre_hook(self._on_step, with_kwargs=True)
            )
            if steer:
                undo.enter_context(installed(layers, self._attend))
            else:  # hooks only look, so the user's own processors make the image
                for layer in layers:
                    hook = partial(self._on_layer, layer)
                    undo.enter_context(layer.module.register_forward_hook(hook, with_kwargs=True))
            yield

    def _on_prompt(self, arguments: dict[str, Any]) -> None:
        if arguments["prompt"] is None:
            raise UnghostError("A trace needs the prompt's words: pass prompt, not prompt_embeds.")
        if arguments.get("prompt_2") not in (None, "", arguments["prompt"]):
            raise UnghostError("Each token must stand for one word in a trace: leave out prompt_2.")
        self._request = arguments

    def _on_step(self, unet: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        sample = args[0] if args else kwargs["sample"]
        if (request := self._request) is not None:
            self._request = None
            given = [request["prompt"]] if isinstance(request["prompt"], str) else request["prompt"]
            prompts = [p for p in given for _ in range(request["num_images_per_prompt"])]
            options = {key: request[key] for key in ("clip_skip", "lora_scale")}
            text = Text(self._model.pipeline, self._model.xl, **options)
            grid = (sample.shape[-2], sample.shape[-1])
            self.recordings.append(
                Recording(text, prompts, grid, self._distractors, self._projection)
            )
        images = len(self.recordings[-1].prompts) if self.recordings else 0
        if len(sample) not in (images, 2 * images):
            raise UnghostError(
                f"The UNet got a batch of {len(sample)} for {images} traced prompts: inside a "
                "trace, run it only by calling the traced pipeline."
            )

    def _attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.recordings[-1].attend(layer, q, k, v)

    def _on_layer(
        self, layer: Layer, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        require_no_mask(kwargs.get("attention_mask"))
        if layer.mapped:
            ours = slice(-len(self.recordings[-1].prompts), None)
            with torch.no_grad():
                pixels, states = args[0][ours], kwargs["encoder_hidden_states"][ours]
                self._attend(layer, *layer.inputs(pixels, states))


@contextmanager
def _overheard(owner: Any, name: str, listen: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """Pass a method's arguments to `listen`. Pipelines have no hook that reveals the prompt."""
    method, shadowed = getattr(owner, name), name in vars(owner)
    signature = inspect.signature(getattr(type(owner), name))

    @wraps(method)
    def overheard(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(owner, *args, **kwargs)
        bound.apply_defaults()
        listen(dict(bound.arguments))
        return method(*args, **kwargs)

    vars(owner)[name] = overheard
    try:
        yield
    finally:
        if shadowed:
            vars(owner)[name] = method
        else:
            del vars(owner)[name]
