"""What a study's page holds, a key without a model, and participants who answer as told."""

import base64
import json
import random
import re

import numpy as np

from unghost.study import answers, key
from unghost.study.assignment import ARMS, assign


def part(study, name):
    return re.search(f'<script id="{name}"[^>]*>(.*?)</script>', study.html)[1]


def grids(study):
    shape = json.loads(part(study, "content"))["grid"]
    cells = map(base64.b64decode, part(study, "grids").split())
    return [np.frombuffer(each, np.uint8).reshape(shape) / 255 for each in cells]


def write_key(folder, methods=("cam", "legrad"), photos=12, trials=12, participants=24):
    """Its last map is the attention check, which comes second."""
    names = [
        (photo, prompt, method, arm)
        for photo in range(photos)
        for prompt in range(3)
        for method in range(len(methods))
        for arm in range(2)
    ]
    lists = [
        [2 * names.index(trial[:4]) + trial.swapped for trial in own]
        for own in assign(photos, len(methods), trials, participants, random.Random(0))
    ]
    maps = [{"photo": p, "prompt": q, "method": methods[m], "arm": ARMS[a]} for p, q, m, a in names]
    design = {
        "model": "none",
        "dataset": "none",
        "methods": list(methods),
        "round": 6 * len(methods),
        "photos": [{"image": f"{n}.png", "prompts": ["=cat", "dog", "bus"]} for n in range(photos)],
        "maps": [*maps, {"photo": photos, "prompt": 1, "method": None, "arm": None}],
        "check": len(maps),
        "lists": [[own[0], 2 * len(maps), *own[1:]] for own in lists],
    }
    design |= {"format": key.FORMAT, "format_version": 1, "study": key.study_id(design)}
    (folder / key.KEY_FILE).write_text(json.dumps(design))
    return design


def answered(design, participant, respond=lambda shown: (True, 3, 3), attentive=True):
    """`respond` takes a map's record, and gives whether it is right, confidence and trust."""
    given = []
    for entry in design["lists"][participant - 1]:
        shown = design["maps"][entry // 2]
        right, confidence, trust = respond(shown) if shown["method"] else (attentive, 5, 5)
        choice = shown["prompt"] if right else (shown["prompt"] + 1) % 3
        ratings = {"confidence": confidence, "trust": trust, "seconds": 2.5}
        given.append({"map": entry // 2, "choice": choice, **ratings})
    header = {"format": answers.FORMAT, "format_version": 1, "study": design["study"]}
    return header | {"participant": participant, "answers": given}


def write_answers(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder
