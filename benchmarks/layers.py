"""Memory-bound pieces of real models, as plain PyTorch through `torch.compile`, in multiples of copy time.

    python -m benchmarks.layers [gn_silu ...] [--inductor] [--kernels all] [--out layers.json]

A "step" row is a forward and a backward through autograd. Its least traffic is the inputs, outputs, incoming
gradients and outgoing gradients once each, and the inputs once more unless the layer is linear in them.
Launches are in brackets.
"""

import torch
import torch.nn.functional as F

from benchmarks import harness, steps
from benchmarks.steps import Case

f16, bf16, f32, fp8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn


def rn(*shape, dt=bf16, grad=False, nhwc=False):
    x = torch.randn(*shape, dtype=dt)
    return (x.contiguous(memory_format=torch.channels_last) if nhwc else x).requires_grad_(grad)


def leaf(*shape, **options):
    return rn(*shape, grad=True, **options)


def label(kind, shape, nhwc=False):
    return f"{kind}{'_nhwc' * nhwc} {'x'.join(map(str, shape))}"


def affine_image(kind, fn, shape, nhwc=False, dt=bf16, parameters=f32):
    return Case(
        label(kind, shape, nhwc),
        fn,
        lambda: (
            leaf(*shape, dt=dt, nhwc=nhwc),
            leaf(shape[1], dt=parameters),
            leaf(shape[1], dt=parameters),
        ),
    )


def gn_silu(shape, nhwc=False):
    return affine_image(
        "gn_silu_step", lambda x, w, b: (F.silu(F.group_norm(x, 32, w, b)),), shape, nhwc, parameters=bf16
    )


def bn_relu(shape, nhwc=False):
    return affine_image(
        "bn_relu_step", lambda x, w, b: (F.batch_norm(x, None, None, w, b, True).relu(),), shape, nhwc
    )


def bn_silu_pool(shape):
    def fn(x, w, b):
        y = F.silu(F.batch_norm(x, None, None, w, b, True))
        return y, y.mean((2, 3), keepdim=True)

    return affine_image("bn_silu_pool_step", fn, shape, True)


def instance_norm(shape):
    return affine_image(
        "instance_norm_step",
        lambda x, w, b: (F.leaky_relu(F.instance_norm(x, weight=w, bias=b)),),
        shape,
        dt=f16,
    )


def channels_first_ln(shape):
    def fn(x, w, b):
        return (F.layer_norm(x.permute(0, 2, 3, 1), w.shape, w, b).permute(0, 3, 1, 2).contiguous(),)

    return affine_image("chfirst_ln_step", fn, shape, parameters=bf16)


def gelu_grn(shape):
    def fn(x, gamma, beta):
        x = F.gelu(x)
        size = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
        return (gamma * (x * (size / (size.mean(-1, keepdim=True) + 1e-6))) + beta + x,)

    return Case(label("gelu_grn_step", shape), fn, lambda: (leaf(*shape), leaf(shape[-1]), leaf(shape[-1])))


def rms(x, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def qk_norm_rope(batch, tokens, heads, kv_heads, width):
    def rotate(x, cos, sin):
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat((-high, low), -1) * sin

    def fn(q, k, wq, wk, cos, sin):
        return tuple(rotate(rms(x, w).transpose(1, 2), cos, sin) for x, w in ((q, wq), (k, wk)))

    return Case(
        label("qk_norm_rope_step", (batch, tokens, heads, width)),
        fn,
        lambda: (
            leaf(batch, tokens, heads, width),
            leaf(batch, tokens, kv_heads, width),
            leaf(width),
            leaf(width),
            rn(tokens, width),
            rn(tokens, width),
        ),
    )


def gated_group_rms(shape, groups):
    def fn(x, gate, w):
        h = (x.float() * F.silu(gate.float())).unflatten(-1, (groups, -1))
        return (w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-5)).flatten(-2).to(x.dtype),)

    return Case(
        label("gated_group_rms_step", shape), fn, lambda: (leaf(*shape), leaf(*shape), leaf(shape[-1]))
    )


def scaled_residual_ln(shape):
    def fn(x, branch, bias, gamma, w, b):
        h = x + gamma * (branch + bias)
        return h, F.layer_norm(h, w.shape, w, b)

    return Case(
        label("scaled_residual_ln_step", shape),
        fn,
        lambda: (leaf(*shape), leaf(*shape), *(leaf(shape[-1]) for _ in range(4))),
    )


def shifted_windows(shape):
    batch, side, _, width = shape

    def fn(x, w, b):
        h = torch.roll(F.layer_norm(x, [width], w, b), (-3, -3), (1, 2))
        return (h.view(batch, side // 7, 7, side // 7, 7, width).transpose(2, 3).reshape(-1, 49, width),)

    return Case(label("ln_roll_windows_step", shape), fn, lambda: (leaf(*shape), leaf(width), leaf(width)))


def biased_softmax(shape):
    return Case(
        label("biased_softmax_step", shape),
        lambda x, bias: (torch.softmax(x + bias, -1),),
        lambda: (leaf(*shape), leaf(*shape[1:])),
    )


def distillation(shape):
    def fn(student, teacher):
        logs = [F.log_softmax(x.float() / 2, -1) for x in (student, teacher)]
        return (F.kl_div(*logs, reduction="batchmean", log_target=True),)

    return Case(label("kl_loss_step", shape), fn, lambda: (leaf(*shape), rn(*shape)))


def capped_cross_entropy(shape):
    return Case(
        label("capped_ce_step", shape),
        lambda x, t: (F.cross_entropy((torch.tanh(x / 30) * 30).float(), t),),
        lambda: (leaf(*shape), torch.randint(shape[1], shape[:1])),
    )


def triplet_loss(shape):
    return Case(
        label("triplet_loss_step", shape),
        lambda *xs: (F.triplet_margin_loss(*xs),),
        lambda: tuple(leaf(*shape, dt=f32) for _ in range(3)),
    )


def along_dim1(function, shape):
    return Case(
        label(f"{function.__name__}_dim1", shape), lambda x: (function(x, 1),), lambda: (rn(*shape, dt=f32),)
    )


def upsample_cat(shape):
    n, c, h, w = shape
    return Case(
        label("upsample_cat_step", shape, True),
        lambda x, skip: (torch.cat((F.interpolate(x, scale_factor=2), skip), 1),),
        lambda: (leaf(*shape, nhwc=True), leaf(n, c, 2 * h, 2 * w, nhwc=True)),
        linear=True,
    )


def bilinear(shape):
    return Case(
        label("bilinear_step", shape),
        lambda x: (F.interpolate(x, scale_factor=2, mode="bilinear"),),
        lambda: (leaf(*shape, dt=f32),),
        linear=True,
    )


def bn_relu_pool(shape):
    def fn(x, w, b):
        return (F.max_pool2d(F.batch_norm(x, None, None, w, b, True).relu(), 3, 2, 1),)

    return affine_image("bn_relu_maxpool_step", fn, shape, True)


def quantise(x, dims):
    scale = x.abs().amax(dims, keepdim=True).float().clamp(min=1e-6) / 448
    return (x.float() / scale).clamp(-448, 448).to(fp8), scale


def rms_block_fp8(shape):
    return Case(
        label("rms_block_fp8", shape),
        lambda x, w: quantise(rms(x, w).unflatten(-1, (-1, 128)), -1),
        lambda: (rn(*shape), rn(shape[-1])),
    )


def mxfp8(shape):
    def fn(x):
        blocks = x.unflatten(-1, (-1, 32)).float()
        exponent = blocks.abs().amax(-1, keepdim=True).view(torch.int32) >> 23 & 0xFF
        biased = (exponent - 8).clamp(min=1)  # 2**8 is the largest power of two in e4m3
        data = (blocks / (biased << 23).view(f32)).clamp(-448, 448).to(fp8)
        return data.flatten(-2), biased.to(torch.uint8).view(torch.float8_e8m0fnu).squeeze(-1)

    return Case(label("mxfp8", shape), fn, lambda: (rn(*shape),))


def tile_fp8(shape):
    return Case(
        label("tile_fp8", shape),
        lambda x: quantise(x.view(-1, 128, shape[1] // 128, 128), (1, 3)),
        lambda: (rn(*shape),),
    )


def both_ways_fp8(shape):
    def fn(x):
        return *quantise(x.unflatten(1, (-1, 32)), -1), *quantise(
            x.t().contiguous().unflatten(1, (-1, 32)), -1
        )

    return Case(label("both_ways_fp8", shape), fn, lambda: (rn(*shape),))


def router(shape, k):
    def fn(logits):
        weights, experts = torch.softmax(logits, -1).topk(k, -1)
        return weights / weights.sum(-1, keepdim=True), experts

    return Case(label(f"router_top{k}", shape), fn, lambda: (rn(*shape, dt=f32),))


def combine_experts(tokens, k, width):
    def fn(rows, weights, owner):
        return (rows.new_zeros(tokens, width).index_add(0, owner, rows * weights[:, None]),)

    return Case(
        label("index_add_experts", (tokens, k, width)),
        fn,
        lambda: (rn(tokens * k, width), rn(tokens * k), torch.randperm(tokens * k) // k),
    )


def scan(shape, dim):
    return Case(
        label(f"softplus_cumsum_dim{dim}", shape),
        lambda x: (F.softplus(x).cumsum(dim),),
        lambda: (rn(*shape, dt=f32),),
    )


def parameter_shapes(width, layers):
    return [
        (3 * width, width),
        (3 * width,),
        (width, width),
        (4 * width, width),
        (4 * width,),
        (width, 4 * width),
        *[(width,)] * 6,
    ] * layers


def adamw(width, layers):
    def fn(params, grads, means, squares):
        torch._foreach_mul_(params, 1 - 1e-3 * 0.1)
        torch._foreach_lerp_(means, grads, 0.1)
        torch._foreach_mul_(squares, 0.95)
        torch._foreach_addcmul_(squares, grads, grads, 0.05)
        torch._foreach_addcdiv_(params, means, torch._foreach_add(torch._foreach_sqrt(squares), 1e-8), -1e-3)
        return *params, *means, *squares

    shapes = parameter_shapes(width, layers)
    return Case(
        label("foreach_adamw", (len(shapes), width)),
        fn,
        lambda: tuple([rn(*s, dt=f32).abs_() for s in shapes] for _ in range(4)),
    )


def casts(width, layers):
    shapes = parameter_shapes(width, layers)
    return Case(
        label("many_casts", (len(shapes), width)),
        lambda xs: tuple(x.to(bf16) for x in xs),
        lambda: ([rn(*s, dt=f32) for s in shapes],),
    )


def gradient_norm(width, layers):
    shapes = parameter_shapes(width, layers)
    return Case(
        label("foreach_norm", (len(shapes), width)),
        lambda xs: (torch.stack(torch._foreach_norm(xs)).norm(),),
        lambda: ([rn(*s, dt=f32) for s in shapes],),
    )


LAYERS = [
    gn_silu((16, 320, 64, 64)),
    gn_silu((16, 320, 64, 64), True),
    gn_silu((4, 128, 256, 256), True),
    bn_relu((128, 256, 28, 28), True),
    bn_relu((128, 64, 112, 112), True),
    bn_relu((256, 2048, 7, 7)),
    bn_relu((64, 64, 112, 112)),
    bn_silu_pool((128, 144, 56, 56)),
    bn_relu_pool((64, 64, 112, 112)),
    instance_norm((2, 32, 96, 96, 96)),
    channels_first_ln((32, 768, 28, 28)),
    channels_first_ln((256, 768, 7, 7)),
    channels_first_ln((256, 384, 14, 14)),
    gelu_grn((64, 56, 56, 384)),
    qk_norm_rope(4, 2048, 32, 8, 128),
    gated_group_rms((8192, 4096), 8),
    scaled_residual_ln((128, 257, 1024)),
    shifted_windows((128, 56, 56, 96)),
    biased_softmax((4096, 3, 49, 49)),
    distillation((1024, 128256)),
    capped_cross_entropy((1024, 256000)),
    triplet_loss((32768, 1024)),
    along_dim1(torch.softmax, (128, 393216)),
    along_dim1(torch.sum, (128, 4096, 4095)),
    along_dim1(torch.argmax, (128, 4096, 4095)),
    upsample_cat((16, 256, 32, 32)),
    bilinear((8, 128, 64, 64)),
    rms_block_fp8((16384, 7168)),
    mxfp8((16384, 4096)),
    tile_fp8((7168, 8192)),
    both_ways_fp8((16384, 4096)),
    router((131072, 128), 8),
    combine_experts(4096, 8, 2048),
    scan((8192, 4096), 1),
    scan((8, 4096, 1024), 1),
    adamw(768, 6),
    casts(768, 12),
    gradient_norm(768, 12),
]
# The same programs, small enough for the emulator.
TINY_LAYERS = [
    gn_silu((2, 64, 4, 4), True),
    bn_relu((2, 8, 4, 4)),
    bn_silu_pool((2, 8, 4, 4)),
    bn_relu_pool((2, 8, 4, 4)),
    instance_norm((2, 2, 4, 4, 4)),
    channels_first_ln((2, 8, 4, 4)),
    gelu_grn((2, 4, 4, 8)),
    qk_norm_rope(2, 4, 4, 2, 8),
    gated_group_rms((4, 32), 2),
    scaled_residual_ln((2, 3, 16)),
    shifted_windows((2, 14, 14, 8)),
    biased_softmax((2, 3, 7, 7)),
    distillation((4, 32)),
    capped_cross_entropy((4, 32)),
    triplet_loss((4, 32)),
    along_dim1(torch.argmax, (2, 8, 7)),
    upsample_cat((2, 8, 4, 4)),
    bilinear((2, 2, 4, 4)),
    rms_block_fp8((4, 256)),
    mxfp8((4, 64)),
    tile_fp8((128, 256)),
    both_ways_fp8((32, 64)),
    router((8, 16), 8),
    combine_experts(4, 2, 8),
    scan((4, 16), 1),
    adamw(4, 1),
    casts(4, 1),
    gradient_norm(4, 1),
]


def trials(options):
    return [
        steps.StepTrial(case, options, beside_copy=True) for case in (TINY_LAYERS if options.tiny else LAYERS)
    ]


def describe(row):
    copy = row["copy_us"]
    times = ", ".join(
        f"{side} {time / copy:.2f} ({row['launches'][side]})" for side, time in row["us"].items()
    )
    return f"{row['ratio']:6.2f}  copy {copy:.0f} us, {times}{steps.notes(row)}"


if __name__ == "__main__":
    raise SystemExit(harness.run(trials, describe, steps.parser(__doc__, jobs=12, timeout=180).parse_args()))
