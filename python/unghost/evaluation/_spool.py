"""Each image's scores, kept on disk until the thresholds are known."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import astuple

import numpy as np

from unghost.evaluation._pair_scores import PAIR
from unghost.evaluation._protocols import Pair
from unghost.evaluation._records import Records


class Spool:
    def __init__(self) -> None:
        self._records = Records()

    def append(self, image_id: str, pairs: Sequence[Pair], scores: np.ndarray) -> None:
        header = json.dumps([image_id, [astuple(pair) for pair in pairs]])
        self._records.append(header.encode() + b"\n" + scores.tobytes())

    def under(self, protocol: str) -> Iterator[tuple[str, list[Pair], np.ndarray]]:
        """Only the pairs of one protocol, and only the images that have any."""
        for record in self._records:
            header, _, data = record.partition(b"\n")
            image_id, listed = json.loads(header)
            pairs = [Pair(*pair) for pair in listed]
            scores = np.frombuffer(data, PAIR).reshape(len(pairs), -1)
            if kept := [i for i, pair in enumerate(pairs) if pair.protocol == protocol]:
                yield image_id, [pairs[i] for i in kept], scores[kept]
