"""Scoring objects by whether a COCO detector finds them."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment

from hitfast.data.instances import Box
from hitfast.errors import InputError
from hitfast.pretrained import loading

DETECTOR = "facebook/detr-resnet-50"
LEAST_CONFIDENCE = 0.3


class Detector:
    """Any object detector that `transformers` runs. Its weights are read only once it is called."""

    def __init__(self, source: str, device: torch.device) -> None:
        if not find_spec("transformers"):
            raise InputError(
                "the detector needs hitfast's detector extra; run pip install transformers, or pass --skip detector"
            )
        self.source, self._device, self._network = source, device, None
        with self._loading():
            from transformers import AutoConfig

            self.labels: dict[str, int] = {v: k for k, v in AutoConfig.from_pretrained(source).id2label.items()}

    @torch.no_grad()
    def __call__(self, picture: Image.Image, label: str) -> tuple[np.ndarray, np.ndarray]:
        """The boxes [N, 4] of this label, and their confidences."""
        network: Any = self._network
        if network is None:
            with self._loading():
                from transformers import AutoImageProcessor, AutoModelForObjectDetection

                self._processor = AutoImageProcessor.from_pretrained(self.source)
                network = AutoModelForObjectDetection.from_pretrained(self.source, use_safetensors=True)
                self._network = network.to(self._device).eval()
        outputs = network(**self._processor(picture, return_tensors="pt").to(self._device))
        (found,) = self._processor.post_process_object_detection(outputs, LEAST_CONFIDENCE, [picture.size[::-1]])
        wanted = found["labels"] == self.labels[label]
        return found["boxes"][wanted].cpu().numpy(), found["scores"][wanted].cpu().numpy()

    def _loading(self) -> Any:
        advice = "give a local copy with --detector FOLDER, or pass --skip detector"
        return loading(f"the detector {self.source!r}", advice)


def match(objects: Sequence[Box], boxes: np.ndarray, confidences: np.ndarray) -> np.ndarray:
    """[objects, 2]: the confidence and the IoU of each one's own detection, or zeros. No detection serves two."""
    a, b = np.reshape(objects, (-1, 1, 4)).astype(float), boxes[None]
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(2)
    overlaps = shared / (sum((box[..., 2:] - box[..., :2]).prod(2) for box in (a, b)) - shared)
    matched = np.zeros((len(objects), 2))
    for row, column in zip(*linear_sum_assignment(overlaps, maximize=True), strict=True):
        if overlaps[row, column]:
            matched[row] = confidences[column], overlaps[row, column]
    return matched
