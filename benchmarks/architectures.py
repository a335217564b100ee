"""These are the architectures of sweep.py, from timm and transformers.

A transformer keeps two of its layers, since the others have the same kernels.
"""

from typing import Any

from workloads import Workload, normal, timm_model, token_ids, transformers_model

TIMM = {
    224: """
        beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny coatnet_nano_rw_224 convit_tiny
        convnextv2_atto davit_tiny deit3_small_patch16_224 densenet121 dla34
        dpn68 ecaresnet26t efficientformer_l1 efficientnet_b0 efficientvit_b0 ese_vovnet19b_dw
        eva02_tiny_patch14_224 fbnetv3_b focalnet_tiny_srf ghostnet_100 gmlp_s16_224
        hrnet_w18_small inception_next_tiny levit_128s mixer_s16_224 mixnet_s mnasnet_100
        mobilenetv2_100 mobilenetv4_conv_small nfnet_l0 pit_ti_224 poolformer_s12 pvt_v2_b0
        regnety_008 repvgg_a0 res2net50_26w_4s resnest14d resnet18 rexnet_100 seresnext26d_32x4d
        skresnet18 swin_tiny_patch4_window7_224 vgg11_bn xcit_nano_12_p16_224
    """,
    256: "cspdarknet53 edgenext_xx_small fastvit_t8 mobilevit_xs swinv2_tiny_window8_256",
    299: "inception_v3 xception41",
}
"""The names are listed by the side of their images."""

ENCODERS = "albert bert convbert deberta-v2 distilbert electra mobilebert mpnet roberta roformer"
BASE_ALBERT = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
DECODERS = "bloom gemma gpt2 gpt_neox llama mistral olmo opt phi qwen2 qwen3 starcoder2"
DECODER_SIZES = {"hidden_size": 1024, "num_attention_heads": 16, "vocab_size": 51_200}
GATED_SIZES = {"intermediate_size": 2816, "num_key_value_heads": 4}
GATED = "gemma llama mistral olmo qwen2 qwen3 starcoder2"


def list_architectures(batch: int) -> dict[str, Workload]:
    found = {
        name: timm_model(name, batch, side)
        for side, names in TIMM.items()
        for name in names.split()
    }

    def add(kind: str, draw_inputs: Any, **sizes: Any) -> None:
        found[kind] = transformers_model(kind, draw_inputs, **sizes)

    for kind in ENCODERS.split():
        sizes = BASE_ALBERT if kind == "albert" else {}
        add(kind, token_ids(batch, 200), num_hidden_layers=2, **sizes)
    for kind in DECODERS.split():
        sizes = DECODER_SIZES | GATED_SIZES if kind in GATED.split() else DECODER_SIZES
        add(kind, token_ids(max(1, batch // 8), 1000), num_hidden_layers=2, **sizes)
    add("t5", token_ids(batch, 200), num_layers=2)
    add("wav2vec2", normal((max(1, batch // 8), 80_000)), num_hidden_layers=2)
    add("whisper", normal((max(1, batch // 8), 80, 3000)), encoder_layers=2, decoder_layers=1)
    add("clip_vision_model", normal((batch, 3, 224, 224)), num_hidden_layers=2)
    add("segformer", normal((max(1, batch // 4), 3, 512, 512)))
    return found
