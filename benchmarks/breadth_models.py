"""These are the whole models of breadth.py. A name ends in its batch, or its batch and tokens."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from workloads import Workload, normal, timm_model, token_ids, transformers_model


def make_perceptron(*widths: int) -> nn.Module:
    layers = nn.Sequential()
    for features, outputs in pairwise(widths):
        layers.extend([nn.Linear(features, outputs), nn.ReLU()])
    return layers


class Recommender(nn.Module):
    """This is DLRM (Naumov et al., 2019): embeddings, their pairwise products, and two perceptrons."""

    TABLES, ROWS, WIDTH, DENSE = 26, 100_000, 128, 13

    def __init__(self) -> None:
        super().__init__()
        self.embeddings = nn.ModuleList(
            [nn.Embedding(self.ROWS, self.WIDTH) for _ in range(self.TABLES)]
        )
        features = self.TABLES + 1
        rows, columns = torch.tril_indices(features, features, offset=-1)
        self.below_diagonal = nn.Buffer(rows * features + columns)
        self.encode = make_perceptron(self.DENSE, 512, 256, self.WIDTH)
        self.decide = make_perceptron(self.WIDTH + len(rows), 1024, 1024, 512, 256)
        self.decide.extend([nn.Linear(256, 1), nn.Sigmoid()])

    @classmethod
    def draw_inputs(cls, batch: int) -> list[Tensor]:
        return [torch.randn(batch, cls.DENSE), torch.randint(cls.ROWS, (batch, cls.TABLES))]

    def forward(self, dense: Tensor, categories: Tensor) -> Tensor:
        encoded = self.encode(dense)
        looked_up = [table(categories[:, number]) for number, table in enumerate(self.embeddings)]
        features = torch.stack([encoded, *looked_up], dim=1)
        products = torch.bmm(features, features.transpose(1, 2)).flatten(start_dim=1)
        return self.decide(torch.cat((encoded, products[:, self.below_diagonal]), dim=1))


def make_unet_stage(channels: int, outputs: int) -> nn.Module:
    layers = nn.Sequential()
    for width in channels, outputs:
        layers.extend([nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1)])
    return layers


class DiffusionUnet(nn.Module):
    """This UNet has three levels of group norms and convolutions, and an attention at the bottom."""

    LEVELS = (128, 128), (128, 256), (256, 512)
    LATENTS, HEADS = 4, 8

    def __init__(self) -> None:
        super().__init__()
        first, last = self.LEVELS[0][0], self.LEVELS[-1][1]
        self.enter = nn.Conv2d(self.LATENTS, first, 3, padding=1)
        self.encoders = nn.ModuleList([make_unet_stage(*level) for level in self.LEVELS])
        self.project = nn.Linear(last, 3 * last)
        self.decoders = nn.ModuleList(
            [make_unet_stage(2 * wide, narrow) for narrow, wide in self.LEVELS]
        )
        self.leave = nn.Conv2d(first, self.LATENTS, 3, padding=1)

    def forward(self, latents: Tensor) -> Tensor:
        return self.leave(self._descend(self.enter(latents), level=0))

    def _descend(self, image: Tensor, level: int) -> Tensor:
        if level == len(self.LEVELS):
            return image + self._attend(image)
        skip = self.encoders[level](image)
        below = self._descend(functional.avg_pool2d(skip, 2), level + 1)
        enlarged = functional.interpolate(below, scale_factor=2, mode="bilinear")
        return self.decoders[level](torch.cat((enlarged, skip), dim=1))

    def _attend(self, image: Tensor) -> Tensor:
        batch, _, height, width = image.shape
        packed = self.project(image.flatten(start_dim=2).transpose(1, 2))
        q, k, v = packed.reshape(batch, height * width, 3, self.HEADS, -1).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v).transpose(2, 3).reshape_as(image)


class WordModel(nn.Module):
    """This is the word-level language model of PyTorch's examples, for WikiText-2."""

    WORDS, WIDTH = 33278, 200

    def __init__(self) -> None:
        super().__init__()
        self.table, self.head = (
            nn.Embedding(self.WORDS, self.WIDTH),
            nn.Linear(self.WIDTH, self.WORDS),
        )
        self.layers = nn.LSTM(self.WIDTH, self.WIDTH, num_layers=2)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.layers(self.table(ids))[0]).log_softmax(dim=-1)


MODELS = {
    "densenet121-b32": timm_model("densenet121", 32),
    "inceptionv3-b32": timm_model("inception_v3", 32, side=299),
    "resnext101-b16": timm_model("resnext101_64x4d", 16),
    "dpn92-b1": timm_model("dpn92", 1),
    "mobilenetv3-b64": timm_model("mobilenetv3_large_100", 64),
    "convnext-tiny-b64": timm_model("convnext_tiny", 64),
    "vit-base-b64": timm_model("vit_base_patch16_224", 64),
    "swin-tiny-b64": timm_model("swin_tiny_patch4_window7_224", 64),
    "unet-b2": Workload(DiffusionUnet, normal((2, DiffusionUnet.LATENTS, 128, 128))),
    "dlrm-b2048": Workload(Recommender, lambda: Recommender.draw_inputs(2048)),
    "lstm-35x20": Workload(WordModel, token_ids(35, 20)),
    "distilgpt2-16x384": transformers_model(
        "gpt2", token_ids(16, 384), "AutoModelForCausalLM", n_layer=6
    ),
    "llama-prefill-2048": transformers_model(
        "llama",
        token_ids(1, 2048),
        num_hidden_layers=6,
        hidden_size=2048,
        intermediate_size=5632,
        num_attention_heads=32,
        num_key_value_heads=4,
    ),
    "whisper-encoder-b8": transformers_model("whisper", normal((8, 80, 3000))),
}
