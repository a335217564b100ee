"""These are the single layers of breadth.py. Their images are channels-last, in and out."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from workloads import Lambda, Workload, normal


def formula(function: Callable[..., Tensor], *shapes: Sequence[int]) -> Workload:
    return Workload(lambda: Lambda(function), normal(*shapes))


def image_layer(make: Callable[[], nn.Module], *shape: int) -> Workload:
    def apply(layer: nn.Module, image: Tensor) -> Tensor:
        return layer(image.movedim(-1, 1)).movedim(1, -1)

    return Workload(lambda: Lambda(apply, make()), normal(shape))


def grouped_convolution(
    batch: int, channels: int, groups: int, window: int, stride: int = 1
) -> Workload:
    def make() -> nn.Module:
        layer = nn.Conv2d(channels, channels, window, stride, padding=window // 2, groups=groups)
        return nn.Sequential(layer, nn.SiLU())

    return image_layer(make, batch, 56, 56, channels)


def with_projections(
    function: Callable[..., Tensor], shape: Sequence[int], *widths: tuple[int, int]
) -> Workload:
    return Workload(
        lambda: Lambda(function, *(nn.Linear(*each, bias=False) for each in widths)), normal(shape)
    )


def squeeze_excite(squeeze: nn.Module, excite: nn.Module, image: Tensor) -> Tensor:
    gates = torch.sigmoid(excite(torch.relu(squeeze(image.mean(dim=(1, 2))))))
    return image * gates.reshape(len(image), 1, 1, -1)


def swiglu(gate: nn.Module, up: nn.Module, x: Tensor) -> Tensor:
    return functional.silu(gate(x)) * up(x)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    swapped = torch.cat((-x[..., half:], x[..., :half]), dim=-1)
    return x * torch.cos(angles) + swapped * torch.sin(angles)


def rotary_attention(packed: Tensor, angles: Tensor) -> Tensor:
    """`packed` is batch x tokens x heads x size: 32 heads of Q, then 8 of K and 8 of V."""
    q, k, v = torch.split(packed.permute(0, 2, 1, 3), (32, 8, 8), dim=1)
    heads = functional.scaled_dot_product_attention(
        rotate(q, angles), rotate(k, angles), v, is_causal=True, enable_gqa=True
    )
    return heads.permute(0, 2, 1, 3).flatten(start_dim=2)


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    scale = torch.rsqrt(x.float().pow(2).mean(dim=-1, keepdim=True) + 1e-6)
    return (x * scale).type_as(x) * gain


def sum_by_row(updates: Tensor, rows: Tensor) -> Tensor:
    sums = torch.zeros(4096, updates.shape[1], device=updates.device)
    return sums.scatter_add(0, rows.unsqueeze(1).expand_as(updates), updates.float())


def group_norm() -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, 320), nn.SiLU())


def warp(image: Tensor, offsets: Tensor) -> Tensor:
    sampled = functional.grid_sample(image.float(), offsets.float().tanh(), align_corners=False)
    return sampled.to(image.dtype)


LAYERS = {
    "depthwise-3x3": grouped_convolution(64, 144, groups=144, window=3),
    "depthwise-5x5-stride": grouped_convolution(64, 144, groups=144, window=5, stride=2),
    "depthwise-7x7": grouped_convolution(64, 96, groups=96, window=7),
    "grouped-4-channels": grouped_convolution(16, 256, groups=64, window=3),
    "conv-transposed": image_layer(
        lambda: nn.ConvTranspose2d(256, 128, 4, stride=2, padding=1), 16, 64, 64, 256
    ),
    "conv-3d": image_layer(lambda: nn.Conv3d(64, 64, 3, padding=1), 2, 32, 64, 64, 64),
    "group-norm": image_layer(group_norm, 2, 128, 128, 320),
    "instance-norm": image_layer(lambda: nn.InstanceNorm2d(64, affine=True), 4, 256, 256, 64),
    "max-pool": image_layer(lambda: nn.MaxPool2d(3, stride=2, padding=1), 64, 112, 112, 64),
    "pixel-shuffle": image_layer(lambda: nn.PixelShuffle(2), 8, 128, 128, 256),
    "resize-channels-last": image_layer(
        lambda: nn.Upsample(scale_factor=4, mode="bilinear"), 8, 32, 32, 256
    ),
    "grid-sample": formula(warp, (16, 32, 128, 128), (16, 128, 128, 2)),
    "squeeze-excite": with_projections(squeeze_excite, (64, 56, 56, 144), (144, 8), (8, 144)),
    "rotary-attention": formula(rotary_attention, (2, 2048, 48, 128), (2048, 128)),
    "swiglu": with_projections(swiglu, (4096, 2048), (2048, 5632), (2048, 5632)),
    "vocabulary-head": Workload(lambda: nn.Linear(768, 50257, bias=False), normal((6144, 768))),
    "rms-norm": formula(rms_norm, (16, 1200, 512), (512,)),
    "top-k": formula(lambda x: torch.topk(x, 50).values, (8, 32000)),
    "sort": formula(lambda x: torch.sort(x).values, (256, 4096)),
    "cumsum": formula(lambda x: torch.cumsum(x.float(), dim=1), (64, 131072)),
    "column-sums": formula(lambda x: torch.sum(x.float(), dim=0), (65536, 512)),
    "total": formula(lambda x: x.float().pow(2).mean().reshape(1), (8192, 4096)),
    "scatter-add": Workload(
        lambda: Lambda(sum_by_row), lambda: [torch.randn(16384, 128), torch.randint(4096, (16384,))]
    ),
}
