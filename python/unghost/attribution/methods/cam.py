"""CAM: the query's product with each last-layer token, taken through the output head."""

from torch import Tensor

from unghost.attribution.methods.base import Method
from unghost.models.base import memoised
from unghost.models.vit.trace import Trace


def cam(trace: Trace, queries: Tensor, layers: int) -> Tensor:
    return trace.on_grid(queries @ _embeddings(trace).mT)


@memoised
def _embeddings(trace: Trace) -> Tensor:
    return trace.tower.head.each_token(trace.tokens(-1))


CAM = Method("CAM", cam, signed=True, threshold=0.6)
