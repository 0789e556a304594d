"""The flags that the commands for a chat model's answers share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from unghost.chat.explainer import ChatExplainer

CHAT_MODEL_HELP = "A hub name or a folder. By default, HuggingFaceTB/SmolVLM-256M-Instruct."
CHAT_METHOD_HELP = "probe (the default), or a baseline: ask, probability, lens or tam."
ChatMethodFlag = Annotated[str | None, Option(help=CHAT_METHOD_HELP)]
MaxTokensFlag = Annotated[
    int | None, Option(min=1, help="Where the model's own answer is cut off (256).")
]
SplitFlag = Annotated[
    bool, Option("--split", help="Show the model the photo in parts too. It is slower.")
]


@dataclass
class ChatFlags:
    model: Annotated[str | None, Option(help=CHAT_MODEL_HELP)] = None
    device: Annotated[str | None, Option(help="cpu, cuda or mps. By default, the best.")] = None
    dtype: Annotated[
        str | None, Option(help="float32, float16 or bfloat16. By default float32, half on CUDA.")
    ] = None
    allow_pickle: Annotated[
        bool, Option("--allow-pickle", help="Accept weights that are not safetensors.")
    ] = False

    @property
    def name(self) -> str:
        from unghost.chat.explainer import DEFAULT_MODEL

        return DEFAULT_MODEL if self.model is None else self.model

    def load(self) -> "ChatExplainer":
        from unghost.chat.explainer import ChatExplainer

        return ChatExplainer.from_pretrained(
            self.name, device=self.device, dtype=self.dtype, allow_pickle=self.allow_pickle
        )
