"""Each gives eager mode's loss, gradients and buffers, in training mode but without dropout."""

import pytest
from checkpoints import SIZES, disturbed, imported_timm
from compiled import assert_same_as_eager, left_to_torch, torch

nn = torch.nn

_SMALL = {"d_model": 16, "vocab_size": 31, "decoder_start_token_id": 0}
TEXTS = {name: SIZES[name] for name in ("bert", "roberta", "distilbert", "gpt2", "llama", "qwen3")}
TEXTS["t5"] = {**_SMALL, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
TEXTS["bart"] = _SMALL | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
IMAGES = {name: SIZES[name] for name in ("resnet", "convnextv2", "vit", "dinov2")}
IMAGES["mobilenet_v1"] = {"depth_multiplier": 0.125}
IMAGES["swin"] = {"image_size": 32, "patch_size": 2, "embed_dim": 8, "window_size": 4}
IMAGES["swin"] |= {"depths": [2, 1], "num_heads": [1, 2]}
TIMM = ["test_efficientnet", "test_efficientnet_gn", "test_byobnet", "test_nfnet", "test_convnext"]
TIMM += ["test_vit3", "test_resnet"]
RESTRIDING = {"as_strided", "as_strided_scatter"}  # of a channels-last global pool


def without_dropout(config):
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    return config


def check(model, cost_of, tolerance=2e-4):
    def script(forward, _):
        for _ in range(2):  # the second is a replay, and adds to the gradients
            cost = cost_of(forward)
            cost.backward()
        return cost

    return assert_same_as_eager(disturbed(model).train(), script, tolerance)


@pytest.mark.parametrize("family", TEXTS)
def test_texts(family):
    hf = pytest.importorskip("transformers")
    config = without_dropout(hf.AutoConfig.for_model(family, **TEXTS[family]))
    kind = (
        "MaskedLM"
        if "bert" in family
        else "Seq2SeqLM"
        if "d_model" in TEXTS[family]
        else "CausalLM"
    )
    ids, mask = torch.randint(3, 31, (3, 9)), torch.arange(9) < torch.tensor([[9], [4], [7]])
    inputs = {
        "input_ids": ids,
        "attention_mask": mask.long(),
        "labels": ids.masked_fill(~mask, -100),
    }
    model = getattr(hf, f"AutoModelFor{kind}").from_config(config)
    names = check(model, lambda forward: forward(**inputs).loss)
    assert family == "t5" or "attention_gradient" in names
    assert left_to_torch(names) <= {"rand", "lift_fresh_copy"}  # LayerDrop, and an empty cache


@pytest.mark.parametrize("family", IMAGES)
def test_images(family):
    hf = pytest.importorskip("transformers")
    config = without_dropout(hf.AutoConfig.for_model(family, num_labels=5, **IMAGES[family]))
    size = getattr(config, "image_size", 32) if "vit" in family or "swin" in family else 64
    model, x, y = (
        hf.AutoModelForImageClassification.from_config(config),
        torch.randn(4, 3, size, size),
        torch.arange(4),
    )
    if family == "mobilenet_v1":  # so deep a random net turns float32's rounding into chaos
        model, x = model.double(), x.double()
    assert left_to_torch(check(model, lambda forward: forward(x, labels=y).loss)) <= RESTRIDING


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    """Stochastic depth is PyTorch's to draw, so it drops the same branches."""
    size = {"img_size": 64} if "vit" in name else {}
    model = imported_timm().create_model(name, num_classes=5, drop_path_rate=0.2, **size)
    x, y = torch.randn(4, 3, 64, 64), torch.arange(4)
    names = check(model, lambda forward: nn.functional.cross_entropy(forward(x), y))
    assert left_to_torch(names) <= {"bernoulli.p", *RESTRIDING}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding="same"), nn.GroupNorm(2, 8), nn.SiLU()
        )
        self.below = nn.Sequential(
            nn.MaxPool2d(2),
            nn.Conv2d(8, 8, 3, padding=2, dilation=2, padding_mode="reflect"),
            nn.InstanceNorm2d(8, affine=True),
            nn.PReLU(8),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        )
        self.last = nn.Conv2d(16, 4, 1)

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([x, self.below(x)], 1))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Transformer(16, 2, 1, 1, 32, dropout=0, batch_first=True)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(5)
        return self.body(x, x[:, :5].flip(1), tgt_mask=mask, tgt_is_causal=True)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(6, 8), nn.GRUCell(8, 3)

    def forward(self, x):
        state, tags = None, [None]
        for step in x:
            state = self.lstm(step, state)
            tags.append(self.gru(state[0], tags[-1]))
        return torch.stack(tags[1:])


def generator():
    stage = nn.ConvTranspose2d(6, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.LeakyReLU(0.2, inplace=True)
    return nn.Sequential(*stage, nn.Conv2d(8, 12, 3), nn.PixelShuffle(2), nn.Tanh())


def signals():
    stage = nn.Conv1d(4, 8, 5, 2), nn.BatchNorm1d(8), nn.ReLU6(inplace=True), nn.MaxPool1d(2)
    return nn.Sequential(nn.ConstantPad1d((1, 2), 0), *stage, nn.AdaptiveAvgPool1d(3), nn.Flatten())


def volumes():
    return nn.Sequential(
        nn.Conv3d(2, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ELU(), nn.AvgPool3d(2)
    )


def wide():
    """Large enough for its activations to be made again going back."""
    return nn.Sequential(
        nn.Linear(8, 512), nn.LayerNorm(512), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 2)
    )


PLAIN = {
    UNet: (2, 3, 12, 16),
    Translator: (3, 7, 16),
    Tagger: (5, 2, 6),
    generator: (3, 6, 5, 5),
    signals: (3, 4, 40),
    volumes: (2, 2, 4, 6, 6),
    wide: (2, 256, 8),
}


@pytest.mark.parametrize("make", PLAIN, ids=lambda make: make.__name__)
def test_plain_modules(make):
    x = torch.randn(PLAIN[make])
    assert not left_to_torch(check(make(), lambda forward: forward(x).sin().mean()))
