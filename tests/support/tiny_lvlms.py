"""Small random instances of the real chat model and processor classes. They read any text."""

import json
from functools import cache, partial

import tokenizers
import torch
import transformers
from tokenizers import decoders, pre_tokenizers, processors

from support.tiny_models import scramble

TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
VISION = {**TOWER, "num_hidden_layers": 2, "image_size": 32, "patch_size": 8}
TEXT = {**TOWER, "num_hidden_layers": 2, "num_key_value_heads": 2, "max_position_embeddings": 1024}
CORPUS = [
    "User: Does the image contain a cat? If yes, output cat; otherwise, output No-cat.\n\n",
    "Assistant: Yes, the image contains a dog. What is in the image? The image shows a red car",
]


def template(start, user, assistant, image, end, text="part.text", opening=None):
    """A chat template: each turn is its role's header, its content and `end`."""
    opening = opening or assistant.rstrip(" ")
    return (
        f"{{{{ {start!r} }}}}{{% for turn in messages %}}"
        f"{{{{ {user!r} if turn.role == 'user' else {assistant!r} }}}}"
        "{% for part in turn.content %}"
        f"{{{{ {image!r} if part.type == 'image' else {text} }}}}"
        f"{{% endfor %}}{{{{ {end!r} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {opening!r} }}}}{{% endif %}}"
    )


def byte_level(special, **named):
    """A GPT-2 style tokenizer that knows the words of `CORPUS`."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(CORPUS, trainer)
    core.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **named)


def sentence_pieces(special, prepend_scheme, **named):
    """A Llama style tokenizer: a mark for spaces, bytes for the unknown, and a start token."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)
    core.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(show_progress=False))
    learnt = json.loads(core.to_str())["model"]
    pieces = [*learnt["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = [tuple(pair) for pair in learnt["merges"]]
    core.model = tokenizers.models.BPE(vocabulary, merges, byte_fallback=True)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (prepend_scheme == "first"))
    core.add_special_tokens(special)
    start = named["bos_token"]
    core.post_processor = processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, core.token_to_id(start))]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **named)


def text_config(tokenizer, **more):
    ids = {f"{k}_token_id": getattr(tokenizer, f"{k}_token_id") for k in ("bos", "eos", "pad")}
    return {**TEXT, **ids, "vocab_size": len(tokenizer), **more}


def saved(folder, config, processor):
    model = scramble(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def _smol_parts():
    end = "<end_of_utterance>"
    special = ["<|im_start|>", "<pad>", end, "<fake_token_around_image>", "<global-img>", "<image>"]
    tokenizer = byte_level(special, bos_token="<|im_start|>", eos_token=end, pad_token="<pad>")
    config = {
        "text_config": text_config(tokenizer, model_type="llama"),
        "vision_config": VISION,
        "scale_factor": 2,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": tokenizer.pad_token_id,
    }
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    chat = template("<|im_start|>", "User: ", "Assistant: ", "<image>", end + "\n")
    return config, sizes, {"tokenizer": tokenizer, "image_seq_len": 4, "chat_template": chat}


def smolvlm(folder):
    """The first SmolVLM, whose model type is idefics3."""
    config, sizes, rest = _smol_parts()
    processor = transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**sizes), **rest)
    return saved(folder, transformers.Idefics3Config(**config), processor)


def smolvlm2(folder):
    config, sizes, rest = _smol_parts()
    processor = transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(**sizes),
        video_processor=transformers.SmolVLMVideoProcessor(),
        **rest,
    )
    return saved(folder, transformers.SmolVLMConfig(**config), processor)


def llava(folder):
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = sentence_pieces([*named.values(), "<image>"], "first", **named)
    config = transformers.LlavaConfig(
        text_config=text_config(tokenizer, model_type="llama"),
        vision_config={**VISION, "model_type": "clip_vision_model"},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("", "USER: ", "ASSISTANT: ", "<image>\n", " "),
    )
    return saved(folder, config, processor)


def _chatml(special, **more):
    """Qwen's tokenizer, and its template given what stands for an image."""
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    tokenizer = byte_level([*named.values(), "<|im_start|>", *special], **named, **more)
    headers = "<|im_start|>user\n", "<|im_start|>assistant\n"
    return tokenizer, partial(template, "", *headers, end="<|im_end|>\n")


def qwen(family, vision, folder, **text):
    marks = {key: f"<|{key}|>" for key in ("vision_start", "vision_end")}
    marks |= {key: f"<|{key}_pad|>" for key in ("image", "video")}
    tokenizer, chat = _chatml(marks.values())
    rope = {"type": "mrope", "mrope_section": [2, 1, 1]}
    # As in the real models, the head has rows that the tokenizer has no token for.
    text = {"rope_scaling": rope, "vocab_size": len(tokenizer) + 8, **text}
    config = getattr(transformers, f"{family}Config")(
        text_config=text_config(tokenizer, **text),
        vision_config={"depth": 2, "num_heads": 2, "hidden_size": 32, **vision},
        **{f"{key}_token_id": tokenizer.convert_tokens_to_ids(mark) for key, mark in marks.items()},
    )
    patch = config.vision_config.patch_size
    third = family.startswith("Qwen3")
    processor = getattr(transformers, f"{family.removesuffix('Moe')}Processor")(
        transformers.Qwen2VLImageProcessor(max_pixels=16384 * 28 * 28, patch_size=patch),
        tokenizer,
        transformers.Qwen3VLVideoProcessor() if third else transformers.Qwen2VLVideoProcessor(),
        chat_template=chat("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    return saved(folder, config, processor)


def qwen3(family, folder, **text):
    """With features from two of the tower's layers added to the language model's first two."""
    vision = {"depth": 3, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    vision |= {"out_hidden_size": 32, "intermediate_size": 32}
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    return qwen(family, vision, folder, rope_scaling=rope, head_dim=8, num_hidden_layers=3, **text)


def onevision(folder):
    """As in the real one, a picture's last pixels are in no patch, and large grids are shrunk."""
    tokenizer, _ = _chatml(["<image>", "<video>"])
    # A header ends with a space and a text starts a line, except in the turn to be generated.
    headers, opening = ("<|im_start|>user ", "<|im_start|>assistant "), "<|im_start|>assistant\n"
    chat = template("", *headers, "<image>", "<|im_end|>", "'\\n' + part.text", opening)
    sides, limit = (34, 68, 102), {"vision_aspect_ratio": "anyres_max_4"}
    canvases = {"image_grid_pinpoints": [[height, width] for height in sides for width in sides]}
    config = transformers.LlavaOnevisionConfig(
        text_config=text_config(tokenizer, model_type="qwen2"),
        vision_config={**VISION, "model_type": "siglip_vision_model", "image_size": 34},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
        **canvases,
        **limit,
    )
    processor = transformers.LlavaOnevisionProcessor(
        transformers.LlavaOnevisionImageProcessor(size={"height": 34, "width": 34}, **canvases),
        tokenizer,
        transformers.LlavaOnevisionVideoProcessor(),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=chat,
        **limit,
    )
    return saved(folder, config, processor)


def internvl(folder):
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
    marks["context_image_token"] = "<IMG_CONTEXT>"
    tokenizer, chat = _chatml(marks.values(), extra_special_tokens=marks)
    config = transformers.InternVLConfig(
        text_config=text_config(tokenizer, model_type="qwen2"),
        vision_config=VISION,
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )
    processor = transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=6),
        tokenizer,
        transformers.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=chat("<IMG_CONTEXT>\n"),
    )
    return saved(folder, config, processor)


def gemma3(folder):
    """With a sliding window that is shorter than any prompt, and an image token with no row."""
    named = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    marks = {f"{key}_token": f"<{key}>" for key in ("boi", "eoi", "image")}
    special = [*named.values(), "<start_of_turn>", "<end_of_turn>", *marks.values()]
    tokenizer = sentence_pieces(special, "never", **named, extra_special_tokens=marks)
    config = transformers.Gemma3Config(
        text_config=text_config(
            tokenizer,
            layer_types=["sliding_attention", "full_attention"],
            sliding_window=12,
            head_dim=8,
            query_pre_attn_scalar=8,
            vocab_size=tokenizer.image_token_id,
        ),
        vision_config={**VISION, "vision_use_head": False},
        mm_tokens_per_image=4,
        **{f"{k}_index": tokenizer.convert_tokens_to_ids(mark) for k, mark in marks.items()},
    )
    headers = "<start_of_turn>user\n", "<start_of_turn>model\n"
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32}),
        tokenizer,
        chat_template=template("<bos>", *headers, "<boi>", "<end_of_turn>\n", "part.text | trim"),
        image_seq_length=4,
    )
    return _ending_turns(folder, *saved(folder, config, processor))


def _ending_turns(folder, model, processor):
    model.generation_config.eos_token_id = processor.tokenizer.encode("<eos><end_of_turn>")[1:]
    model.generation_config.save_pretrained(folder)
    return model, processor


@cache
def _small_mobilenet():
    """Gemma's vision tower with two blocks. A configuration can only name a timm architecture."""
    from timm.models import mobilenetv5, register_model

    @register_model
    def mobilenetv5_two_blocks(**options):
        blocks = mobilenetv5.decode_arch_def([["er_r1_k3_s2_e1_c8"]] * 2)
        return mobilenetv5.mobilenetv5_300m_enc(
            block_args=blocks, msfa_output_resolution=2, **options
        )

    return mobilenetv5_two_blocks.__name__


def gemma3n(folder):
    """With shared keys, and a sliding window that is shorter than any prompt."""
    named = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    marks = {f"{key}_token": f"<{key}>" for key in ("boi", "boa", "eoi", "image", "eoa", "audio")}
    special = [*named.values(), "<start_of_turn>", "<end_of_turn>", *marks.values()]
    tokenizer = sentence_pieces(special, "never", **named, extra_special_tokens=marks)
    words = tokenizer.eoi_token_id
    config = transformers.Gemma3nConfig(
        text_config=text_config(
            tokenizer,
            num_hidden_layers=4,
            layer_types=["sliding_attention", "full_attention"] * 2,
            num_kv_shared_layers=2,
            sliding_window=12,
            head_dim=8,
            laurel_rank=4,
            hidden_size_per_layer_input=8,
            vocab_size_per_layer_input=words,
            final_logit_softcapping=3.0,
        ),
        vision_config={"architecture": _small_mobilenet(), "vocab_offset": words, "vocab_size": 2},
        audio_config={
            "vocab_offset": words + 2,
            "vocab_size": 2,
            "hidden_size": 16,
            "conf_num_hidden_layers": 1,
        },
        vision_soft_tokens_per_image=4,
        **{f"{key}_id": tokenizer.convert_tokens_to_ids(mark) for key, mark in marks.items()},
    )
    headers = "<start_of_turn>user\n", "<start_of_turn>model\n"
    processor = transformers.Gemma3nProcessor(
        transformers.Gemma3nAudioFeatureExtractor(),
        transformers.SiglipImageProcessor(size={"height": 32, "width": 32}),
        tokenizer,
        chat_template=template("<bos>", *headers, "<image>", "<end_of_turn>\n"),
        image_seq_length=4,
    )
    return _ending_turns(folder, *saved(folder, config, processor))


def library_inputs(processor, image, text, reply, split=False):
    content = [{"type": "image"}] * (image is not None) + [{"type": "text", "text": text}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    prompt += " " + reply if reply and prompt.endswith(":") else reply
    options = {"add_special_tokens": not prompt.startswith("<bos>"), "return_tensors": "pt"}
    for option in ("do_image_splitting", "crop_to_patches", "do_pan_and_scan"):
        if hasattr(processor.image_processor, option):
            options[option] = split
    if image and not split and hasattr(processor.image_processor, "image_grid_pinpoints"):
        # OneVision, as it reads each of several images: a square of tokens and a newline.
        pair = processor.image_processor([[image, image]], return_tensors="pt")
        ids = processor.tokenizer(prompt.replace("<image>", "<image>" * 17), **options)
        return {**ids, **{key: value[:1] for key, value in pair.items()}}
    return processor(text=[prompt], images=image and [image], **options)


def make_local(model):
    """Silence the vision tower's attention, so that a patch depends on its own pixels alone.

    Gemma-3n's small tower has none: its convolutions reach a few pixels beyond a cell.
    """
    with torch.no_grad():
        for name, weight in _tower(model).named_parameters():
            if "attn." in name or "attention." in name:
                weight.zero_()
    return model


def make_transparent(model):
    """Make a ViT's patch its mean red, green and blue, then zeros, up to a scale and a shift.

    The connector is left as it is.
    """
    with torch.no_grad():
        for name, weight in _tower(model).named_parameters():
            if "merger" not in name:
                weight.fill_(weight.ndim == 1 and name.endswith("weight"))
                if weight.ndim >= 4:  # the convolution that cuts the patches
                    weight[range(3), range(3)] = 1 / weight[0, 0].numel()
    return model


def _tower(model):
    parts = dict(model.model.named_children())
    return next(parts[key] for key in ("vision_model", "vision_tower", "visual") if key in parts)


MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_2_5 = {"out_hidden_size": 32, "intermediate_size": 32, "fullatt_block_indexes": [1]}
BUILDERS = {
    "smolvlm": smolvlm,
    "smolvlm2": smolvlm2,
    "llava": llava,
    "qwen2-vl": partial(qwen, "Qwen2VL", {"embed_dim": 32}),
    "qwen2.5-vl": partial(qwen, "Qwen2_5_VL", QWEN_2_5),
    "qwen3-vl": partial(qwen3, "Qwen3VL"),
    "qwen3-vl-moe": partial(qwen3, "Qwen3VLMoe", **MIXTURE),
    "gemma3": gemma3,
    "gemma3n": gemma3n,
    "onevision": onevision,
    "internvl": internvl,
}
