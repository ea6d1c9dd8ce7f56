"""The models whose training steps are tested and timed, with random weights."""

import itertools

import torch
import transformers
from torch import nn
from torch.nn import functional

NAMES = ("gpt2", "llama", "bert", "convnext", "resnet", "dit", "segformer", "unet")


class DiTBlock(nn.Module):
    """A transformer block whose norms are scaled, shifted and gated by a vector for each sample."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def attend(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        return self.projection(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, x, condition):
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(condition)[:, None].chunk(6, -1)
        x = x + gate1 * self.attend(self.norm(x) * (1 + scale1) + shift1)
        return x + gate2 * self.mlp(self.norm(x) * (1 + scale2) + shift2)


class DiT(nn.Module):
    def __init__(self, width, heads, layers):
        super().__init__()
        self.blocks = nn.ModuleList(DiTBlock(width, heads) for _ in range(layers))

    def forward(self, x, condition, target):
        for block in self.blocks:
            x = block(x, condition)
        return {"loss": functional.mse_loss(x, target)}


class TimedResidualBlock(nn.Module):
    def __init__(self, inputs, outputs, time_width):
        super().__init__()

        def convolve(channels):
            groups = min(32, channels // 4)
            return nn.Sequential(
                nn.GroupNorm(groups, channels), nn.SiLU(), nn.Conv2d(channels, outputs, 3, padding=1)
            )

        self.first, self.second = convolve(inputs), convolve(outputs)
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(time_width, outputs))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        return self.shortcut(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class UNet(nn.Module):
    """A diffusion model that predicts noise. Each of `widths` is a level, with half the side of the last."""

    def __init__(self, widths):
        super().__init__()
        base, time_width = widths[0], 4 * widths[0]
        self.register_buffer("frequencies", torch.logspace(0, -4, base // 2))
        self.time = nn.Sequential(nn.Linear(base, time_width), nn.SiLU(), nn.Linear(time_width, time_width))
        self.stem = nn.Conv2d(3, base, 3, padding=1)
        levels = list(itertools.pairwise([base, *widths]))
        self.down = nn.ModuleList(TimedResidualBlock(above, width, time_width) for above, width in levels)
        self.middle = TimedResidualBlock(widths[-1], widths[-1], time_width)
        self.up = nn.ModuleList(
            TimedResidualBlock(2 * width, above, time_width) for above, width in levels[::-1]
        )
        self.head = nn.Sequential(
            nn.GroupNorm(min(32, base // 4), base), nn.SiLU(), nn.Conv2d(base, 3, 3, padding=1)
        )

    def forward(self, x, timesteps, noise):
        angles = timesteps[:, None] * self.frequencies
        time = self.time(torch.cat((angles.sin(), angles.cos()), 1))
        x, skips = self.stem(x), []
        for block in self.down:
            skips.append(block(x, time))
            x = functional.avg_pool2d(skips[-1], 2)
        x = self.middle(x, time)
        for block in self.up:
            x = block(torch.cat((functional.interpolate(x, scale_factor=2), skips.pop()), 1), time)
        return {"loss": functional.mse_loss(self.head(x), noise)}


def _unet(tiny):
    widths, batch, side = ([8], 2, 4) if tiny else ([128, 256, 512], 32, 64)
    x, noise = (torch.randn(batch, 3, side, side) for _ in range(2))
    return UNet(widths), {"x": x, "timesteps": torch.randint(1000, (batch,)), "noise": noise}


def _segformer(tiny, dropout):
    """Its head resizes each stage's output, and its loss the logits, bilinearly."""
    classes, batch, side = (3, 2, 16) if tiny else (19, 8, 512)
    small = {
        "num_encoder_blocks": 2,
        "depths": [1, 0],
        "hidden_sizes": [16, 16],
        "sr_ratios": [1, 1],
        "decoder_hidden_size": 16,
    }
    config = transformers.SegformerConfig(
        num_labels=classes, classifier_dropout_prob=dropout, drop_path_rate=dropout, **(small if tiny else {})
    )
    inputs = {
        "pixel_values": torch.randn(batch, 3, side, side),
        "labels": torch.randint(classes, (batch, side, side)),
    }
    with torch.device("cpu"):  # it reads its drop rates from a tensor
        model = transformers.SegformerForSemanticSegmentation(config)
        model.eval()(torch.zeros(1, 3, 64, 64))  # its first call installs hooks, which would break the graph
    return model.to(inputs["labels"].device), inputs


def _language_model(name, tiny, layers, dropout):
    width, heads, batch, length = (32, 2, 2, 16) if tiny else (768, 12, 16, 512)
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers}
    shared = {"use_cache": False, **sizes, **({"vocab_size": 99} if tiny else {})}
    if name == "gpt2":
        dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        config = transformers.GPT2Config(**shared, **dropouts, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config)
        model.loss_type = "ForCausalLM"  # unset, it logs a warning, which breaks the graph
    elif name == "llama":
        config = transformers.LlamaConfig(
            **shared, intermediate_size=width // 3 * 8, num_key_value_heads=heads // 2
        )
        model = transformers.LlamaForCausalLM(config)
    else:
        dropouts = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], dropout)
        config = transformers.BertConfig(**shared, **dropouts, intermediate_size=4 * width)
        model = transformers.BertForMaskedLM(config)
    tokens = torch.randint(1, config.vocab_size, (batch, length))
    return model, {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(tokens.shape) < 0.2, -100)}


def _image_model(name, tiny):
    stages = {"hidden_sizes": [16, 32], "depths": [1, 1]} if tiny else {}
    classes, batch, side = (10, 4, 16) if tiny else (1000, 64, 224)
    if name == "convnext":
        small = {"num_stages": 2, "layer_scale_init_value": 0.5} if tiny else {}
        config = transformers.ConvNextConfig(num_labels=classes, **stages, **small)
        model = transformers.ConvNextForImageClassification(config)
    else:
        config = transformers.ResNetConfig(num_labels=classes, embedding_size=16 if tiny else 64, **stages)
        model = transformers.ResNetForImageClassification(config)
    pixels = torch.randn(batch, 3, side, side).contiguous(memory_format=torch.channels_last)
    inputs = {"pixel_values": pixels, "labels": torch.randint(classes, (batch,))}
    return model.to(memory_format=torch.channels_last), inputs


def build(name, device, tiny=False, layers=6, dropout=0.1):
    """A model in training mode, and the keyword arguments for which its result has a "loss"."""
    torch.manual_seed(0)
    with torch.device(device):
        if name in ("convnext", "resnet"):
            model, inputs = _image_model(name, tiny)
        elif name == "segformer":
            model, inputs = _segformer(tiny, dropout)
        elif name == "unet":
            model, inputs = _unet(tiny)
        elif name == "dit":
            batch, tokens, width, heads = (2, 16, 32, 2) if tiny else (32, 256, 1152, 16)
            x, target = torch.randn(2, batch, tokens, width)
            model = DiT(width, heads, layers)
            inputs = {"x": x.clone(), "condition": torch.randn(batch, width), "target": target.clone()}
        else:
            model, inputs = _language_model(name, tiny, layers, dropout)
    return model.train(), inputs
