"""Records the cross-attention of a user's pipeline calls, for as long as a context lasts."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from unghost import ops
from unghost._utils.errors import UnghostError
from unghost._utils.text import printable
from unghost.models.diffusion.adapter import Diffusion
from unghost.models.diffusion.attention import (
    HeatMean,
    Layer,
    cross_attention_layers,
    installed,
    require_no_mask,
)
from unghost.models.diffusion.prompts import KeyProjection, Phrase, Text, occurrences


class Recording:
    def __init__(
        self,
        text: Text,
        prompts: Sequence[str],
        grid: tuple[int, int],
        distractors: Mapping[str, Sequence[str]],
        projection: KeyProjection,
    ) -> None:
        """`prompts` has one entry for each image."""
        self.text, self.prompts, self._projection = text, list(prompts), projection
        self._tokens = max(2, min(text.window, max(map(text.length, set(prompts)))))
        self._mean = HeatMean(grid)
        self._purified = [
            each for word, others in distractors.items() for each in self._purify(word, others)
        ]

    def positions(self, word: str, image: int) -> list[int]:
        """The tokens of every occurrence of the word that the text encoder saw whole."""
        prompt = self.prompts[image]
        if not (places := occurrences(word, prompt)):
            raise _absent(word, prompt)
        spans = [self.text.visible_span(places[0]), *map(self.text.span, places[1:])]
        return [position for span in spans if self.text.fits(span) for position in span]

    def heat(self, word: str, image: int) -> Tensor:
        positions = self.positions(word, image)
        if self._mean.empty:
            raise UnghostError("The pipeline stopped before any attention ran: call it again.")
        return self._mean.maps((image, positions)).mean(0)

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Record a layer. With guidance, the batch is the unconditional rows, then ours."""
        batch, heads, window, _ = k.shape
        first, keys = batch - len(self.prompts), k.clone()
        for images, positions, states in self._purified:
            rows = [first + image for image in images]
            targets = torch.zeros(len(rows), window, dtype=torch.bool, device=k.device)
            targets[:, positions] = True
            # Only the keys are wanted here, so one query will do.
            keys[rows] = ops.cross_attention(
                q[rows, :, :1],
                keys[rows],
                v[rows],
                targets,
                layer.keys(states.to(k)[None]),
                **self._projection.among(len(states)),
            ).keys.to(k.dtype)
        each = torch.eye(self._tokens, window, dtype=torch.bool, device=k.device)
        none = each.new_zeros(batch, window)
        result = ops.cross_attention(q, keys, v, none, heat_tokens=each.expand(batch, -1, -1))
        if layer.mapped:
            self._mean.add(result.heat[first:], heads)
        return result.output

    def _purify(
        self, word: str, others: Sequence[str]
    ) -> list[tuple[list[int], list[int], Tensor]]:
        """For each prompt with the word: its images, the word's tokens, the distractors' states."""
        places = {prompt: occurrences(word, prompt) for prompt in self.prompts}
        if not any(places.values()):
            raise _absent(word, self.prompts[0])
        purified = []
        for prompt, found in places.items():
            if found and others:
                images = [image for image, own in enumerate(self.prompts) if own == prompt]
                positions = self.positions(word, images[0])
                # The encoder is causal: what follows a word has no bearing on its state.
                states = self.text.word_states([Phrase(found[0].before, o) for o in others])
                purified.append((images, positions, states))
        return purified


def _absent(word: str, prompt: str) -> UnghostError:
    return UnghostError(
        f"{printable(word, 60)!r} is not in the prompt {printable(prompt, 100)!r}: "
        "give a whole word or phrase of it."
    )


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
