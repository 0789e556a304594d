"""The default method."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from unghost.chat.asking import ask
from unghost.chat.sight import Sight, Statement, Verdict


def ground(sight: Sight, statements: Sequence[Statement]) -> list[Verdict]:
    inspection = sight.inspection
    replies = [f"The image shows {m.subject}" for s in statements for m in s.mentions]
    read = inspection.read([inspection.tokens("Describe the image.", reply) for reply in replies])
    image = F.normalize(inspection.image.middle - inspection.image.middle.mean(0), dim=-1)
    grids = sight.token_map(torch.stack([states.middle[-1] for states in read]) @ image.T)
    asked = ask(sight, statements)
    return [Verdict(verdict.grounding, grid) for verdict, grid in zip(asked, grids, strict=True)]
