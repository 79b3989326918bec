"""Reading convolutional nets and vision transformers, in the layouts of timm and transformers.

timm's configuration only names an architecture, so its sizes are those of the weights.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cysinga import layer
from cysinga._model import FeedForwardNet
from cysinga._pretrained.checkpoint import Checkpoint, Config, activation, filled
from cysinga._pretrained.text_families import chain, classifier, head_depth
from cysinga._pretrained.transformer import GatedMLP, LayerScale, SelfAttention, TransformerBlock
from cysinga._pretrained.vision import (
    GlobalResponseNorm,
    ImageModel,
    SamePadding,
    SqueezeExcite,
    VisionTransformer,
)

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_RESNET_DEPTHS = {
    "18": (2, 2, 2, 2), "26": (2, 2, 2, 2), "34": (3, 4, 6, 3), "50": (3, 4, 6, 3),
    "101": (3, 4, 23, 3), "152": (3, 8, 36, 3), "200": (3, 24, 36, 3),
}  # fmt: skip
_CONVNEXT_DEPTHS = {
    **dict.fromkeys(("atto", "femto", "pico"), (2, 2, 6, 2)),
    "nano": (2, 2, 8, 2),
    "tiny": (3, 3, 9, 3),
}
_VIT_HEADS_AND_DEPTH = {"tiny": (3, 12), "small": (6, 12), "base": (12, 12), "large": (16, 24)}
# For each stage: the stride of its first block, and whether it has ReLU in place of hard swish.
_MOBILENET_V3 = {
    "small": ((2, True), (2, True), (2, False), (1, False), (2, False), (1, False)),
    "large": ((1, True), (2, True), (2, True), (2, False), (1, False), (2, False), (1, False)),
}
_EFFICIENTNET_STRIDES = 1, 2, 2, 2, 1, 2, 1


class _Stack(list[layer.Layer]):
    """Layers in order, and the channels that the last of them gives."""

    def __init__(
        self, saved: Checkpoint, width: Any = None, *, like_tensorflow: bool = False
    ) -> None:
        self.saved, self.width, self.like_tensorflow = saved, width, like_tensorflow

    def branch(self) -> "_Stack":
        return _Stack(self.saved, self.width, like_tensorflow=self.like_tensorflow)

    def conv(self, name: str, norm: str = "", after: Any = None, **settings: Any) -> "_Stack":
        """With the batch norm of that name, and a layer of the class `after`."""
        if self.like_tensorflow and (stride := settings.get("stride", 1)) > 1:
            self.append(SamePadding(size=self.saved.shape(f"{name}.weight")[-1], stride=stride))
            settings["padding"] = 0
        self.append(conv := self.saved.conv(name, self.width, **settings))
        self.width = conv.out_channels
        if norm:
            self.append(
                self.saved.batch_norm(norm, self.width, 1e-3 if self.like_tensorflow else 1e-5)
            )
        self.extend([after()] if after else [])
        return self

    def channel_norm(self, name: str, eps: float = 1e-6) -> None:
        norm = self.saved.layer_norm(name, self.width, eps)
        self.extend([layer.Transpose(_TO_LAST), norm, layer.Transpose(_TO_FIRST)])

    def add_residual(
        self, body: "_Stack", shortcut: "_Stack | None" = None, after: Any = None
    ) -> None:
        if body.width != (shortcut or self).width:
            raise ValueError(
                f"a block has {body.width} channels and its shortcut {(shortcut or self).width}"
            )
        self.append(
            layer.Residual(
                list(body),
                shortcut=(shortcut and list(shortcut)) or None,
                activation=after and after(),
            )
        )
        self.width = body.width

    def model(self, head: str) -> ImageModel:
        return _model(self.saved, FeedForwardNet(self), self.width, head)


def _model(saved: Checkpoint, backbone: layer.Layer, width: int, head: str) -> ImageModel:
    config, last = saved.config, None
    if "architecture" in config and config.get("num_classes", int(saved.has(head))):
        last = saved.linear(head, width, config.get("num_classes"))
    elif saved.prefix:
        last = classifier(saved, head, width)
    return ImageModel(backbone=backbone, head=last, width=width)


def _timm_arguments(saved: Checkpoint, *known: str) -> Config:
    """What was changed from the named architecture. Those `known` are plain from the weights."""
    changed = saved.config.get("model_args", {})
    harmless = "num_classes", "in_chans", "drop_rate", "drop_path_rate", *known
    if other := [name for name in changed if name not in harmless]:
        raise ValueError(f"config.json: cysinga does not support {other[0]} among its model_args")
    return saved.config.inner("model_args")


def _blocks(depths: Sequence[int], first_stride: int = 1) -> Iterator[tuple[int, int, int]]:
    """The stage, the number and the stride of each."""
    for stage, count in enumerate(depths):
        for number in range(count):
            yield stage, number, 1 if number else 2 if stage else first_stride


def _stages(config: Config) -> tuple[list[int], list[int]]:
    """The depth and the width of each."""
    depths, widths = config.counts("depths"), config.counts("hidden_sizes")
    if len(widths) < len(depths):
        raise ValueError(f"config.json: it has {len(depths)} depths and {len(widths)} hidden_sizes")
    return depths, widths


def timm_resnet(saved: Checkpoint, name: re.Match[str]) -> ImageModel:
    """Wide ResNets, ResNeXts, and the "d" kind with its deep stem, too."""
    saved.config.require(global_pool="avg")
    depths = _timm_arguments(saved, "layers", "channels").counts(
        "layers", _RESNET_DEPTHS[name["depth"]]
    )
    net, is_deep = _Stack(saved), bool(name["d"])
    if is_deep:
        net.conv("conv1.0", "conv1.1", layer.ReLU, stride=2).conv("conv1.3", "conv1.4", layer.ReLU)
    net.conv("conv1.6" if is_deep else "conv1", "bn1", layer.ReLU, stride=1 if is_deep else 2)
    net.append(layer.MaxPool2d(3, 2, 1))
    for stage, number, stride in _blocks(depths):
        at, body, shortcut = f"layer{stage + 1}.{number}", net.branch(), net.branch()
        if name["depth"] in ("18", "34"):
            body.conv(f"{at}.conv1", f"{at}.bn1", layer.ReLU, size=3, stride=stride)
            body.conv(f"{at}.conv2", f"{at}.bn2", size=3)
        else:
            body.conv(f"{at}.conv1", f"{at}.bn1", layer.ReLU, size=1)
            body.conv(
                f"{at}.conv2",
                f"{at}.bn2",
                layer.ReLU,
                size=3,
                stride=stride,
                groups=int(name["groups"] or 1),
            )
            body.conv(f"{at}.conv3", f"{at}.bn3", size=1)
        if (stride > 1 or body.width != net.width) and is_deep:
            shortcut.extend([layer.AvgPool2d(2, ceil_mode=True)] if stride > 1 else [])
            shortcut.conv(f"{at}.downsample.1", f"{at}.downsample.2")
        elif stride > 1 or body.width != net.width:
            shortcut.conv(f"{at}.downsample.0", f"{at}.downsample.1", stride=stride)
        net.add_residual(body, shortcut, layer.ReLU)
    net.append(layer.GlobalAvgPool2d())
    return net.model("fc")


def resnet(saved: Checkpoint) -> ImageModel:
    config, net = saved.config, _Stack(saved, saved.config.count("num_channels", 3))
    saved.enter("resnet")
    depths, widths = _stages(config)

    def after() -> layer.Layer:
        return activation(config.get("hidden_act", "relu"))

    def conv(stack: _Stack, at: str, after: Any, **settings: Any) -> None:
        stack.conv(f"{at}.convolution", f"{at}.normalization", after, **settings)

    conv(
        net,
        "embedder.embedder",
        after,
        outputs=config.count("embedding_size", 64),
        size=7,
        stride=2,
    )
    net.append(layer.MaxPool2d(3, 2, 1))
    for stage, number, stride in _blocks(
        depths, 1 + config.get("downsample_in_first_stage", False)
    ):
        at, body, shortcut = f"encoder.stages.{stage}.layers.{number}", net.branch(), net.branch()
        width, is_early = widths[stage], config.get("downsample_in_bottleneck", False)
        if config.get("layer_type") == "basic":
            conv(body, f"{at}.layer.0", layer.ReLU, size=3, stride=stride)
            conv(body, f"{at}.layer.1", None, outputs=width, size=3)
        else:
            conv(body, f"{at}.layer.0", layer.ReLU, size=1, stride=stride if is_early else 1)
            conv(body, f"{at}.layer.1", layer.ReLU, size=3, stride=1 if is_early else stride)
            conv(body, f"{at}.layer.2", None, outputs=width, size=1)
        if stride > 1 or width != net.width:
            conv(shortcut, f"{at}.shortcut", None, size=1, stride=stride)
        net.add_residual(body, shortcut, after)
    net.append(layer.GlobalAvgPool2d())
    return net.model("/classifier.1")


def _add_stage(net: _Stack, stage: int, stride: int, after: Any, gating: tuple[Any, Any]) -> None:
    """Inverted residual blocks. `gating` are the activations within squeeze-and-excitation."""
    saved = net.saved
    for number in range(saved.count(f"blocks.{stage}")):
        at, body, stride = f"blocks.{stage}.{number}", net.branch(), 1 if number else stride
        norms = (f"{at}.bn{n}" for n in (1, 2, 3))
        if saved.has(f"{at}.conv"):
            body.conv(f"{at}.conv", next(norms), after, stride=stride)
        else:
            expands = saved.has(f"{at}.conv_pwl") or saved.has(f"{at}.bn3")
            if saved.has(f"{at}.conv_exp"):
                body.conv(f"{at}.conv_exp", next(norms), after, stride=stride)
            else:
                if expands:
                    body.conv(f"{at}.conv_pw", next(norms), after, size=1)
                body.conv(
                    f"{at}.conv_dw",
                    next(norms),
                    after,
                    outputs=body.width,
                    stride=stride,
                    groups=body.width,
                )
            if saved.has(f"{at}.se"):
                gate = body.branch().conv(
                    f"{at}.se.conv_reduce", after=gating[0], size=1, bias=True
                )
                gate.conv(
                    f"{at}.se.conv_expand", after=gating[1], outputs=body.width, size=1, bias=True
                )
                body.append(SqueezeExcite(gate=FeedForwardNet(gate)))
            body.conv(f"{at}.conv_pwl" if expands else f"{at}.conv_pw", next(norms), size=1)
        if stride == 1 and body.width == net.width:
            net.add_residual(body)
        else:
            net.append(FeedForwardNet(body))
            net.width = body.width


def timm_efficientnet(saved: Checkpoint, name: re.Match[str]) -> ImageModel:
    """V2, the "lite" kind and MobileNetV2 too."""
    saved.config.require(global_pool="avg")
    _timm_arguments(saved, "channel_multiplier", "depth_multiplier")
    after = layer.ReLU6 if name["relu6"] else layer.SiLU
    net = _Stack(saved, like_tensorflow=bool(name["tf"])).conv("conv_stem", "bn1", after, stride=2)
    for stage, stride in enumerate(_EFFICIENTNET_STRIDES[: max(saved.count("blocks"), 6)]):
        _add_stage(net, stage, stride, after, (after, layer.Sigmoid))
    net.conv("conv_head", "bn2", after, size=1).append(layer.GlobalAvgPool2d())
    return net.model("classifier")


def timm_mobilenet_v3(saved: Checkpoint, name: re.Match[str]) -> ImageModel:
    saved.config.require(global_pool="avg")
    _timm_arguments(saved, "channel_multiplier", "depth_multiplier")
    after = layer.ReLU if name["minimal"] else layer.Hardswish
    net = _Stack(saved, like_tensorflow=bool(name["tf"])).conv("conv_stem", "bn1", after, stride=2)
    for stage, (stride, has_relu) in enumerate(_MOBILENET_V3[name["size"]]):
        _add_stage(
            net, stage, stride, layer.ReLU if has_relu else after, (layer.ReLU, layer.Hardsigmoid)
        )
    net += layer.GlobalAvgPool2d(), (last := saved.linear("conv_head", net.width, None)), after()
    net.width = last.out_features
    return net.model("classifier")


def _convnext_block(
    net: _Stack, names: Sequence[str], is_v2: bool, has_scale: bool, after: layer.Layer
) -> None:
    saved, width, (depthwise, norm, first, response, second, scale) = net.saved, net.width, names
    body = net.branch().conv(depthwise, outputs=width, groups=width, bias=True)
    body += layer.Transpose(_TO_LAST), saved.layer_norm(norm, width, 1e-6)
    body += (wide := saved.linear(first, width, None)), after
    if is_v2:
        ones = (1,) * (len(saved.shape(f"{response}.weight")) - 1)
        state = {
            it: saved.take(f"{response}.{it}", *ones, wide.out_features).ravel()
            for it in ("weight", "bias")
        }
        body.append(filled(GlobalResponseNorm(features=wide.out_features), **state))
    body.append(saved.linear(second, wide.out_features, width))
    body += [_layer_scale(saved, scale, width)] if has_scale else []
    body.append(layer.Transpose(_TO_FIRST))
    net.add_residual(body)


def _layer_scale(saved: Checkpoint, name: str, width: int) -> LayerScale:
    weight = saved.take(name, width)  # first, since `width` is only a claim until then
    return filled(LayerScale(features=width), weight=weight)


def timm_convnext(saved: Checkpoint, name: re.Match[str]) -> ImageModel:
    saved.config.require(global_pool="avg")
    depths = _CONVNEXT_DEPTHS.get(name["size"], (3, 3, 27, 3))
    net, is_v2 = _Stack(saved), bool(name["v2"])
    net.conv("stem.0", size=4, stride=4, padding=0, bias=True).channel_norm("stem.1")
    for stage, number, stride in _blocks(
        _timm_arguments(saved, "depths", "dims").counts("depths", depths)
    ):
        if stride > 1:
            net.channel_norm(f"stages.{stage}.downsample.0")
            net.conv(f"stages.{stage}.downsample.1", size=2, stride=2, padding=0, bias=True)
        parts = "conv_dw", "norm", "mlp.fc1", "mlp.grn", "mlp.fc2", "gamma"
        names = [f"stages.{stage}.blocks.{number}.{part}" for part in parts]
        _convnext_block(net, names, is_v2, not is_v2, layer.GELU())
    net += layer.GlobalAvgPool2d(), saved.layer_norm("head.norm", net.width, 1e-6)
    return net.model("head.fc")


def convnext(saved: Checkpoint) -> ImageModel:
    config, net = saved.config, _Stack(saved, saved.config.count("num_channels", 3))
    saved.enter(config["model_type"])
    is_v2, patch = config["model_type"] == "convnextv2", config.count("patch_size", 4)
    (depths, widths), has_scale = _stages(config), config.get("layer_scale_init_value", 1) > 0
    net.conv(
        "embeddings.patch_embeddings",
        outputs=widths[0],
        size=patch,
        stride=patch,
        padding=0,
        bias=True,
    )
    net.channel_norm("embeddings.layernorm")
    for stage, number, stride in _blocks(depths):
        at = f"encoder.stages.{stage}"
        if stride > 1:
            net.channel_norm(f"{at}.downsampling_layer.0")
            net.conv(
                f"{at}.downsampling_layer.1",
                outputs=widths[stage],
                size=2,
                stride=2,
                padding=0,
                bias=True,
            )
        parts = "dwconv", "layernorm", "pwconv1", "grn", "pwconv2", "layer_scale_parameter"
        names, after = (
            [f"{at}.layers.{number}.{it}" for it in parts],
            activation(config.get("hidden_act", "gelu")),
        )
        _convnext_block(net, names, is_v2, has_scale and not is_v2, after)
    eps = config.get("layer_norm_eps", 1e-12)
    net += layer.GlobalAvgPool2d(), saved.layer_norm("layernorm", net.width, eps)
    return net.model("/classifier")


def _vision_transformer(
    saved: Checkpoint, names: Sequence[str], patch: int | None, width: int, **parts: Any
) -> VisionTransformer:
    projection, token, positions = names
    size = saved.shape(f"{projection}.weight", width, None, patch, patch)[-1]
    side = math.isqrt(saved.shape(positions, 1, None, width)[1] - 1)
    patches = saved.conv(projection, None, width, size, stride=size, padding=0, bias=True)
    return filled(
        VisionTransformer(patches=patches, width=width, side=side, **parts),
        class_token=saved.take(token, 1, 1, width),
        positions=saved.take(positions, 1, 1 + side**2, width),
    )


def vit(saved: Checkpoint) -> ImageModel:
    """DINOv2 too, which scales each branch."""
    config, is_dino = saved.config, saved.config["model_type"] == "dinov2"
    saved.enter(config["model_type"])
    width, p = config.count("hidden_size", 768), config.get("hidden_dropout_prob", 0.0)
    eps = config.get("layer_norm_eps", 1e-6 if is_dino else 1e-12)
    norms = ("norm1", "norm2") if is_dino else ("layernorm_before", "layernorm_after")

    def mlp(at: str) -> list[layer.Layer]:
        if is_dino and config.get("use_swiglu_ffn", False):
            inner = saved.shape(f"{at}.mlp.weights_out.weight", width, None)[1]
            gate, up = saved.linears(f"{at}.mlp.weights_in", width, inner, 2)
            down = saved.linear(f"{at}.mlp.weights_out", inner, width)
            return [GatedMLP(gate=gate, activation=layer.SiLU(), up=up, down=down)]
        names = ("mlp.fc1", "mlp.fc2") if is_dino else ("intermediate.dense", "output.dense")
        inner = (
            int(width * config.positive("mlp_ratio", 4))
            if is_dino
            else config.count("intermediate_size", 3072)
        )
        first, second = (
            saved.linear(f"{at}.{names[0]}", width, inner),
            saved.linear(f"{at}.{names[1]}", inner, width),
        )
        return [
            first,
            activation(config.get("hidden_act", "gelu")),
            second,
            layer.Dropout(0 if is_dino else p),
        ]

    def block(at: str) -> TransformerBlock:
        scales = [
            [_layer_scale(saved, f"{at}.layer_scale{n}.lambda1", width)] if is_dino else []
            for n in (1, 2)
        ]
        has_bias = config.get("qkv_bias", True)
        attention = SelfAttention(
            **{
                it: saved.linear(f"{at}.attention.attention.{it}", width, width, has_bias)
                for it in ("query", "key", "value")
            },
            output=chain(
                saved.linear(f"{at}.attention.output.dense", width, width),
                layer.Dropout(p),
                *scales[0],
            ),
            depth=head_depth(width, config.count("num_attention_heads", 12)),
            dropout=config.get("attention_probs_dropout_prob", 0.0),
            is_causal=False,
        )
        return TransformerBlock(
            attention=attention,
            attention_norm=saved.layer_norm(f"{at}.{norms[0]}", width, eps),
            mlp=chain(*mlp(at), *scales[1]),
            mlp_norm=saved.layer_norm(f"{at}.{norms[1]}", width, eps),
            norm_first=True,
        )

    takes_both = is_dino and bool(saved.prefix)  # as its published classifiers do
    backbone = _vision_transformer(
        saved,
        [
            f"embeddings.{it}"
            for it in ("patch_embeddings.projection", "cls_token", "position_embeddings")
        ],
        config.get("patch_size"),
        width,
        dropout=layer.Dropout(p),
        blocks=FeedForwardNet(
            block(f"encoder.layer.{n}") for n in range(config.count("num_hidden_layers", 12))
        ),
        norm=saved.layer_norm("layernorm", width, eps),
        pooling="both" if takes_both else "cls",
    )
    saved.ignore(r"(^|\.)(pooler\.dense\.|mask_token$)")
    return _model(saved, backbone, width * (1 + takes_both), "/classifier")


def timm_vit(saved: Checkpoint, name: re.Match[str]) -> ImageModel:
    changed = _timm_arguments(
        saved, "img_size", "patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio"
    )
    heads, count = _VIT_HEADS_AND_DEPTH[name["size"]]
    width, pooling = (
        saved.shape("cls_token", 1, 1, None)[2],
        saved.config.get("global_pool", "token"),
    )
    if pooling not in ("token", "avg"):
        raise ValueError(f"config.json: cysinga does not support global_pool={pooling!r}")

    def block(at: str) -> TransformerBlock:
        scales = [
            [_layer_scale(saved, f"{at}.ls{n}.gamma", width)] if name["dino"] else []
            for n in (1, 2)
        ]
        query, key, value = saved.linears(f"{at}.attn.qkv", width, width, 3)
        output, depth = (
            chain(saved.linear(f"{at}.attn.proj", width, width), *scales[0]),
            head_depth(width, changed.count("num_heads", heads)),
        )
        first = saved.linear(f"{at}.mlp.fc1", width, None)
        return TransformerBlock(
            attention=SelfAttention(query=query, key=key, value=value, output=output, depth=depth),
            attention_norm=saved.layer_norm(f"{at}.norm1", width, 1e-6),
            mlp=chain(
                first,
                layer.GELU(),
                saved.linear(f"{at}.mlp.fc2", first.out_features, width),
                *scales[1],
            ),
            mlp_norm=saved.layer_norm(f"{at}.norm2", width, 1e-6),
            norm_first=True,
        )

    backbone = _vision_transformer(
        saved,
        ("patch_embed.proj", "cls_token", "pos_embed"),
        None,
        width,
        dropout=layer.Identity(),
        blocks=FeedForwardNet(block(f"blocks.{n}") for n in range(changed.count("depth", count))),
        norm=saved.layer_norm("norm" if pooling == "token" else "fc_norm", width, 1e-6),
        pooling="cls" if pooling == "token" else "mean",
    )
    return _model(saved, backbone, width, "head")


_RESNET = (
    r"(wide_)?resne(xt|t)(?P<depth>18|26|34|50|101|152|200)(?P<d>d)?(_2|_(?P<groups>\d+)x\d+d)?"
)
TIMM: dict[str, Callable[[Checkpoint, re.Match[str]], ImageModel]] = {
    _RESNET: timm_resnet,
    r"(?P<tf>tf_)?(efficientnet(_b\d|v2_(s|m|l|xl|b\d|rw_[tsm]))"
    r"|(?P<relu6>efficientnet_lite\d|mobilenetv2_\d+d?))": timm_efficientnet,
    r"(?P<tf>tf_)?mobilenetv3_(?P<size>small|large)_(?P<minimal>minimal_)?\d{3}": timm_mobilenet_v3,
    r"convnext(?P<v2>v2)?_"
    r"(?P<size>atto|femto|pico|nano|tiny|small|base|x?large|huge)": timm_convnext,
    r"(vit|deit)_(?P<size>tiny|small|base|large)_patch\d+_(\d+|(?P<dino>dinov2))": timm_vit,
}
