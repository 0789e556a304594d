"""A text-only chat model from transformers."""

from functools import cached_property
from typing import Any

import torch

from unghost._utils.errors import UnghostError
from unghost.models import hub
from unghost.models.base import weights_version
from unghost.models.checkpoints import load_checkpoint, load_tokenizer, quiet_transformers
from unghost.models.runtime import choose_device, choose_dtype


class ChatModel:
    """The weights load on the first reply, so that cached work never waits for them."""

    def __init__(
        self,
        name: str,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype = "float32",
        allow_pickle: bool = False,
    ) -> None:
        self._name, self._allow_pickle = name, allow_pickle
        self._device, self._dtype = choose_device(device), choose_dtype(dtype)
        if (config := hub.find(name, "config.json")) is None:
            raise UnghostError(f"{name} has no config.json: give a transformers chat model.")
        self.fingerprint = f"{weights_version(name, config.parent)} {self._dtype}"

    def reply(self, question: str, *, opening: str, max_tokens: int, seed: int) -> str:
        """Sample how a reply goes on after `opening`. A line cut by `max_tokens` is dropped."""
        model, tokenizer = self._loaded
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
        )
        inputs = tokenizer(prompt + opening, add_special_tokens=False, return_tensors="pt")
        ids = inputs["input_ids"].to(self._device)
        # Sampling draws from torch's global generators, which belong to the caller.
        kind = self._device.type
        devices = [] if kind == "cpu" else range(torch.get_device_module(kind).device_count())
        with (
            torch.random.fork_rng(devices, device_type="cuda" if kind == "cpu" else kind),
            torch.no_grad(),
            quiet_transformers(),
        ):
            (torch.default_generator if kind == "cpu" else torch).manual_seed(seed)
            new = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max_tokens,
                do_sample=True,
                temperature=0.8,
                top_p=0.95,
            )[0, ids.shape[1] :]
        text: str = tokenizer.decode(new, skip_special_tokens=True)
        return text if len(new) < max_tokens else text[: max(map(text.rfind, "\n,")) + 1]

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        import transformers

        name = self._name
        tokenizer = load_tokenizer(name)
        if not tokenizer.chat_template:
            raise UnghostError(f"{name} has no chat template: choose an instruction-tuned model.")
        model = load_checkpoint(
            transformers.AutoModelForCausalLM,
            name,
            self._dtype,
            self._allow_pickle,
            device=self._device,
        )
        return model, tokenizer
