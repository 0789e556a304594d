"""The commands whose output is in stored/, and the inputs that they need besides those there."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import torch

from support import tiny_diffusion, tiny_lvlms
from support.tiny_scorers import save_tiny_bert
from support.tiny_wordnet import write_wordnet

STORED = Path(__file__).with_name("stored")
WRITTEN_IN = "/tmp/unghost"
# The small CLIP sees these about half of the time, so its calibrated maps are lit.
CLASSES = ("mud", "ivy", "lamp", "bus", "pig")

_CLIP = "--model clip --device cpu"
_PHOTO = "coco/images/0001.png"
_CHAT = "--model chat --device cpu"
_DISCOVERY = f"{_CHAT} -c {' -c '.join(CLASSES)} --crops-per-image 3"
_JUDGES = "--clip-model clip --bert-model bert"
_PRESET = "--preset preset/mine.json"

# Each writes into the folder of its own name, which later ones may read. What one prints as JSON
# is kept in printed/.
COMMANDS = {
    "explanation": f"explain {_PHOTO} -p mud -p ivy {_CLIP} --out explanation --json",
    "run": f"run coco/instances.json {_CLIP} --shard-size 3 --out run --json",
    "run-raw": "run shard.tar -p bus -p map -d pig -d ivy --method legrad --scale raw "
    f"--size 24x40 --keep-maps 1 {_CLIP} --shard-size 2 --out run-raw --json",
    "run-list": f"run list.jsonl -p bus --no-osp {_CLIP} --shard-size 2 --out run-list --json",
    "run-daam": "run photos -p cat -p bus -d dog -d sofa --beta 0.5 --model sd --device cpu "
    "--size 16x24 --out run-daam --json",
    "evaluation": f"evaluate coco {_CLIP} --protocol absent --control random-atoms "
    "--faithfulness-steps 3 --out evaluation",
    "ablation": f"tune coco {_CLIP} --ablation --atom-counts 2 --method gradcam --scale minmax "
    "--protocol other-object --limit 3 --out ablation",
    "wordnet": "dictionary -p mud -p slime -p pig --strategy wordnet --out wordnet/words.json",
    "classes": "dictionary --dataset coco --out classes/words.json --json",
    "preset": f"tune coco {_CLIP} --method legrad --dictionary classes/words.json --limit 2 "
    "--atom-counts 1,3 --cosine-limits 0.9,0.99 --out preset/mine.json --json",
    "with-preset": f"explain {_PHOTO} -p mud {_CLIP} {_PRESET} --out with-preset",
    "with-dictionary": f"explain {_PHOTO} -p mud {_CLIP} --dictionary wordnet/words.json "
    "--out with-dictionary",
    "held-out": f"evaluate coco {_CLIP} {_PRESET} --scale minmax --protocol other-object "
    "--out held-out",
    "leakage": f"leakage -p mud -p ivy -p bus {_CLIP} --out leakage",
    "study": f"leakage --dataset coco {_CLIP} --negatives 2 --scale minmax --out study",
    "sources": f"leakage --image {_PHOTO} -p mud {_CLIP} --max-atoms 3 --out sources",
    "concepts": f"concepts discover photos {_DISCOVERY} --out concepts",
    "companions": "concepts distractors concepts --out companions/words.json",
    "concept-explanation": f"concepts explain concepts {_PHOTO} --device cpu --text 'What is it?' "
    "--answer 'a red car' --json",
    "concept-evaluation": f"concepts evaluate coco --dictionary concepts --device cpu {_JUDGES} "
    "--out concept-evaluation",
}
# killed-NAME/ is what each of these left when it was killed.
RESUMED = ("run", "run-raw", "run-list")


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def save_chat_model(folder):
    """A small SmolVLM that says yes to some crops and no to others, as random weights do not."""
    model, processor = tiny_lvlms.smolvlm(folder)
    (yes,), (no,) = processor.tokenizer([" Yes", " No"], add_special_tokens=False).input_ids
    head = model.lm_head.weight
    with torch.no_grad():
        # The sign of this logit differs from crop to crop.
        head[yes], head[no] = 50 * head[216], -50 * head[216]
    model.save_pretrained(folder)


def add_inputs(folder):
    """Adds what is seeded or derived to a folder that has clip/ and coco/."""
    tiny_diffusion.BUILDERS["sd1"](folder / "sd")
    save_chat_model(folder / "chat")
    save_tiny_bert(folder / "bert")
    nouns = [("soil", 27, None), ("mud slime", 27, "soil"), ("sand", 27, "soil")]
    write_wordnet(folder / "nouns", nouns)

    images = sorted(folder.glob("coco/images/*.png"))
    (folder / "photos").mkdir()
    for image in (*images[:3], images[-1]):
        shutil.copy(image, folder / "photos")
    with tarfile.open(folder / "shard.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
        for image in images[:4]:
            member = tarfile.TarInfo(image.name)
            member.size = image.stat().st_size
            shard.addfile(member, io.BytesIO(image.read_bytes()))
    rows = (
        {"image": f"coco/images/{image.name}", "prompts": [name], "labels": [name, "hut"]}
        for image, name in zip(images, CLASSES[:3], strict=False)
    )
    (folder / "list.jsonl").write_text("\n".join(map(json.dumps, rows)))
