"""For .ci/install-checks: small models and files, written with the test suite's builders."""

import runpy
import sys
from pathlib import Path

import numpy as np
import peft
import torch
from safetensors.torch import save_file

from support import tiny_datasets, tiny_diffusion, tiny_lvlms, tiny_models

work = Path(sys.argv[1])
tests = work / "checkout/tests"


def folder(name: str) -> Path:
    (path := work / "samples" / name).mkdir(parents=True, exist_ok=True)
    return path


tiny_datasets.write_coco(folder("coco"), images=4)
model, processor = tiny_models.transformers_siglip(folder("siglip"))
for part in (model, processor):
    part.save_pretrained(folder("siglip"))
model.name_or_path = str(folder("siglip"))
lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
peft.get_peft_model(model, lora).save_pretrained(folder("peft"))
tiny_models.save_open_clip(tiny_models.timm_config(), folder("open-clip"))
tiny_diffusion.BUILDERS["sd1"](folder("diffusion"))
for family, build in tiny_lvlms.BUILDERS.items():
    build(folder(f"lvlm/{family}"))
save_file(
    {"image_encoder.pos_embed": torch.zeros(1, 1, 1, 768)}, folder("sam") / "vit_b.safetensors"
)

if not (wordnet := folder("wordnet") / "dict").exists():
    runpy.run_path(str(tests / "data/test_wordnet.py"))["write_wordnet"](wordnet)

pixels, mask = np.array(tiny_models.photo()), np.zeros((36, 48), bool)
mask[8:24, 10:30] = True
# Two of the real file's classes, which are not among ImageNet's usual thousand.
rows = [(pixels, [mask], target) for target in ("n01322343", "n02084071") * 2]
write = runpy.run_path(str(tests / "data/datasets/test_imagenet_seg.py"))["write"]
write(folder("imagenet-seg"), *rows)
