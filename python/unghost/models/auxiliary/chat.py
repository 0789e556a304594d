"""A text-only chat model from transformers."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from unghost._utils.errors import UnghostError
from unghost.models import hub
from unghost.models.checkpoints import load_checkpoint, load_tokenizer, quiet_transformers
from unghost.models.runtime import choose_device, choose_dtype

_MODEL_FILES = "*.safetensors *.bin *config.json *token* *.model vocab.* merges.* *.jinja"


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
        self.fingerprint = f"{_version(name, config.parent)} {self._dtype}"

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


def _version(name: str, folder: Path) -> str:
    """Changes with the model's files, without reading them. The hub names a folder by commit."""
    if not Path(name).is_dir():
        return f"{name}@{folder.name}"
    files = sorted(
        {path for kind in _MODEL_FILES.split() for path in folder.glob(kind) if path.is_file()}
    )
    # Unlike the time of modification, that of the last change survives no copy over the file.
    stamps = [(file.name, file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    return f"{folder.resolve()} {stamps}"
