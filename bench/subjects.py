"""What several benchmarks run on: prompts, and true architectures with random weights."""

import io
from itertools import product
from pathlib import Path
from typing import Any

import sentencepiece
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from unghost.dictionary import default_vocabulary

SIGLIP = "google/siglip-base-patch16-224"
FEW_PROMPTS = list(default_vocabulary()[::8][:80])
MANY_PROMPTS = [size + word for size, word in product(("", "small "), default_vocabulary())][:1000]


def save_siglip(folder: Path, **vision: int) -> None:
    """SigLIP B/16, but for `vision`. It needs no download, and its text tower is cut short."""
    folder.mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"a photo of a small {word}" for word in default_vocabulary()),
        model_writer=(pieces := io.BytesIO()),
        vocab_size=300,
        minloglevel=2,
    )
    (folder / "spiece.model").write_bytes(pieces.getvalue())
    transformers.SiglipTokenizer(str(folder / "spiece.model")).save_pretrained(folder)
    transformers.SiglipImageProcessor().save_pretrained(folder)
    torch.manual_seed(0)
    text = vision | {"num_hidden_layers": 1, "max_position_embeddings": 32, "vocab_size": 300}
    text |= {"bos_token_id": 1, "eos_token_id": 2}
    config = transformers.SiglipConfig(text_config=text, vision_config=vision)
    transformers.SiglipModel(config).save_pretrained(folder)


def clip_b16(attention: str = "sdpa") -> Any:
    """Text is cached anyway, so its text tower is cut short, and takes SigLIP's tokens."""
    torch.manual_seed(0)
    text = {"num_hidden_layers": 1, "vocab_size": 32_000, "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.CLIPConfig(text_config=text, vision_config={"patch_size": 16})
    return transformers.AutoModel.from_config(config, attn_implementation=attention).eval()


def sd2_base() -> Any:
    import diffusers

    letters = sorted(ByteLevel.alphabet())
    pieces = [*letters, *(c + "</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    text = transformers.CLIPTextConfig(
        hidden_size=1024,
        intermediate_size=4096,
        num_hidden_layers=23,
        num_attention_heads=16,
        hidden_act="gelu",
    )
    return diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(
            sample_size=64,
            attention_head_dim=(5, 10, 20, 20),
            cross_attention_dim=1024,
            use_linear_projection=True,
        ).eval(),
        vae=diffusers.AutoencoderKL(
            block_out_channels=(128, 256, 512, 512),
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            layers_per_block=2,
            sample_size=512,
        ).eval(),
        text_encoder=transformers.CLIPTextModel(text).eval(),
        tokenizer=transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77),
        scheduler=diffusers.PNDMScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            skip_prk_steps=True,
            steps_offset=1,
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
