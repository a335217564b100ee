"""These are the models of shipped_models.py that PyTorch exports, with random weights."""

from pathlib import Path

import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.nn import functional
from workloads import Instance, Lambda, Workload, normal, token_ids


def convolve(channels: int, outputs: int, window: int = 1, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(channels, outputs, window, stride, window // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU())


class PartialStage(nn.Module):
    """This cross-stage partial block joins half of its input and the result of each bottleneck."""

    def __init__(self, channels: int, outputs: int, depth: int = 1):
        super().__init__()
        half = outputs // 2
        self.enter, self.leave = convolve(channels, outputs), convolve((2 + depth) * half, outputs)
        pairs = ([convolve(half, half, 3) for _ in range(2)] for _ in range(depth))
        self.bottlenecks = nn.ModuleList([nn.Sequential(*pair) for pair in pairs])

    def forward(self, image: Tensor) -> Tensor:
        parts = list(self.enter(image).chunk(2, dim=1))
        for bottleneck in self.bottlenecks:
            parts.append(parts[-1] + bottleneck(parts[-1]))
        return self.leave(torch.cat(parts, dim=1))


class Yolo(nn.Module):
    """This detector has the layers of YOLOv8n, and ends in a threshold and non-maximum suppression."""

    CLASSES, BINS, STRIDES, WIDTHS = 80, 16, (8, 16, 32), (64, 128, 256)
    MIN_SCORE, MAX_OVERLAP, MAX_BOXES = 0.25, 0.5, 300

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            convolve(3, 16, 3, 2), convolve(16, 32, 3, 2), PartialStage(32, 32)
        )
        self.stages = nn.ModuleList(
            nn.Sequential(convolve(n // 2, n, 3, 2), PartialStage(n, n, depth))
            for n, depth in zip(self.WIDTHS, (2, 2, 1))
        )
        self.squeeze, self.pool = convolve(256, 128), convolve(512, 256)
        self.ups = nn.ModuleList([PartialStage(384, 128), PartialStage(192, 64)])
        self.strides = nn.ModuleList([convolve(n, n, 3, 2) for n in (64, 128)])
        self.downs = nn.ModuleList([PartialStage(192, 128), PartialStage(384, 256)])
        self.boxes, self.classes = (
            nn.ModuleList(
                nn.Sequential(
                    convolve(n, width, 3), convolve(width, width, 3), nn.Conv2d(width, width, 1)
                )
                for n in self.WIDTHS
            )
            for width in (4 * self.BINS, self.CLASSES)
        )

    def forward(self, image: Tensor) -> Tensor:
        boxes, scores = zip(*map(self._decode, range(3), self._extract(image)))
        box, (score, label) = torch.cat(boxes), torch.cat(scores).max(dim=1)
        found = torch.cat((box, score[:, None], label[:, None].float()), dim=1)[
            score > self.MIN_SCORE
        ]
        apart = found[:, :4] + 1024 * found[:, 5:]  # Boxes of different classes never overlap.
        return found[torchvision.ops.nms(apart, found[:, 4], self.MAX_OVERLAP)[: self.MAX_BOXES]]

    def _extract(self, image: Tensor) -> list[Tensor]:
        levels = [self.stem(image)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        pools = [self.squeeze(levels.pop())]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, stride=1, padding=2))
        coarse = [self.pool(torch.cat(pools, dim=1))]
        for up in self.ups:
            enlarged = functional.interpolate(coarse[-1], scale_factor=2)
            coarse.append(up(torch.cat((enlarged, levels.pop()), dim=1)))
        features = [coarse.pop()]
        for stride, down in zip(self.strides, self.downs):
            features.append(down(torch.cat((stride(features[-1]), coarse.pop()), dim=1)))
        return features

    def _decode(self, level: int, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the corners of each cell's box, and its score for each class."""
        rows, columns = torch.meshgrid(*map(torch.arange, features.shape[2:]), indexing="ij")
        centres = torch.stack((columns, rows), dim=-1).reshape(-1, 2) + 0.5
        shares = self.boxes[level](features)[0].reshape(4, self.BINS, -1).softmax(dim=1)
        reach = (shares * torch.arange(self.BINS)[:, None]).sum(dim=1).T
        corners = torch.cat((centres - reach[:, :2], centres + reach[:, 2:]), dim=1)
        scores = (self.classes[level](features)[0] - 2.2).sigmoid().reshape(self.CLASSES, -1).T
        return corners * self.STRIDES[level], scores


def make_rt_detr() -> nn.Module:
    """Return RT-DETR on ResNet-18, with each query's scores and box side by side."""
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    backbone = transformers.RTDetrResNetConfig(out_indices=[2, 3, 4], **sizes)
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=[128, 256, 512],
        hidden_expansion=0.5,
        decoder_layers=3,
        num_labels=80,
    )

    def detect(model: nn.Module, image: Tensor) -> Tensor:
        found = model(image)
        return torch.cat((found.logits, found.pred_boxes), dim=-1)

    return Lambda(detect, transformers.RTDetrForObjectDetection(config))


def make_mamba() -> nn.Module:
    """Return four layers of Mamba-130M. The exporter unrolls their scans."""
    config = transformers.MambaConfig(num_hidden_layers=4, vocab_size=1024, use_cache=False)
    return Lambda(lambda model, ids: model(ids)[0], transformers.MambaModel(config))


WORKLOADS = {
    "yolo-nms": Workload(Yolo, normal((1, 3, 640, 640))),
    "rt-detr": Workload(make_rt_detr, normal((1, 3, 640, 640))),
    "mamba": Workload(make_mamba, token_ids(1, 64)),
}


def export(name: str, path: Path) -> None:
    instance = Instance(WORKLOADS[name], "cpu", torch.float32)
    # Only the tracing exporter takes a slice of a tensor whose length comes from data.
    torch.onnx.export(
        instance.module, tuple(instance.inputs), path, dynamo=name != "yolo-nms", verbose=False
    )
