"""The ops of the cliff hunt. A function's parameters name its operands, which `Operands.named` makes."""

import torch
import torch.nn.functional as F


class Operands:
    """The main operand of a case has 2**24 elements or more."""

    HAVE_LAYOUTS = frozenset({"x", "positive", "unit", "data", "integers", "mask", "volume"})

    def __init__(self, dtype, channels_last, tiny):
        self.dtype, self.channels_last, self.tiny = dtype, channels_last, tiny

    def laid_out(self, x):
        if not self.channels_last or x.ndim < 4:
            return x
        return x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)

    def plain(self, *shape):
        return self.laid_out(torch.randn(shape, dtype=self.dtype))

    def leaf(self, *shape):
        return self.plain(*shape).requires_grad_()

    def between(self, low, high, shape):
        return self.laid_out(torch.empty(shape, dtype=self.dtype).uniform_(low, high))

    def named(self, names):
        n, c, h, w = image = (2, 8, 8, 8) if self.tiny else (32, 128, 64, 64)
        r, k = (32, 16) if self.tiny else (8192, 2048)
        b, heads, t, d = (2, 2, 8, 8) if self.tiny else (8, 16, 1024, 128)
        leaf, plain, between, randint = self.leaf, self.plain, self.between, torch.randint
        makers = {
            # Images
            "x y z": lambda: leaf(*image),
            "positive": lambda: between(0.5, 2, image).requires_grad_(),
            "unit": lambda: between(0.05, 0.95, image).requires_grad_(),
            "data other": lambda: plain(*image),
            "soft": lambda: between(0, 1, image),
            "signs": lambda: plain(*image).sign(),
            "mask": lambda: self.laid_out(  # the same in every set of inputs, since it decides shapes
                (torch.arange(n * c * h * w) * 2654435761 % 8191 < 4096).view(image)
            ),
            "integers": lambda: self.laid_out(randint(1, 100, image)),
            "channel_picks": lambda: self.laid_out(randint(c, image)),
            "channel_order": lambda: torch.randperm(c),
            "pixel_labels": lambda: randint(c, (n, h, w)),
            "grid": lambda: torch.empty(n, h, w, 2, dtype=self.dtype).uniform_(-1, 1).requires_grad_(),
            "theta": lambda: leaf(n * c // 2, 2, 3),
            "gamma beta": lambda: leaf(c),
            "mean variance": lambda: between(0.5, 2, [c]),
            "filters": lambda: leaf(c, c, 3, 3),
            "depthwise": lambda: leaf(c, 1, 7, 7),
            "signal": lambda: leaf(n, c, h * w),
            "volume": lambda: leaf(2, c, n // 2 + 1, h, w),
            # Matrices
            "rows rows2 rows3": lambda: leaf(r, k),
            "buffer": lambda: plain(r, k),
            "weight bias": lambda: leaf(k),
            "matrix": lambda: leaf(k, k),
            "labels": lambda: randint(k, (r,)),
            "row_signs": lambda: plain(r).sign(),
            "row_picks": lambda: randint(r, (r,)),
            "row_order": lambda: torch.randperm(r),
            "column_picks": lambda: randint(k, (r, k)),
            "column_order": lambda: torch.randperm(k).repeat(r, 1),
            # Attention, and a step's writes to a cache
            "q k v": lambda: leaf(b, heads, t, d),
            "scores_mask": lambda: torch.rand(t, t) < 0.9,
            "cache": lambda: plain(b, heads, 4 * t, d),
            "new": lambda: plain(b, heads, 4, d),
            "positions": lambda: torch.randperm(4 * t)[:4],
        }
        by_name = {name: make for group, make in makers.items() for name in group.split()}
        return tuple(by_name[name]() for name in names)


def assigned(target, index, value):
    target[index] = value
    return target


def resized(mode, scale, **options):
    return lambda x: F.interpolate(x, scale_factor=scale, mode=mode, **options)


def sampled(mode, padding):
    return lambda x, grid: F.grid_sample(x, grid, mode, padding, align_corners=False)


ACTIVATIONS = {
    "relu": lambda x: F.relu(x),
    "relu6": lambda x: F.relu6(x),
    "leaky_relu": lambda x: F.leaky_relu(x),
    "prelu": lambda x, gamma: F.prelu(x, gamma),
    "elu": lambda x: F.elu(x),
    "selu": lambda x: F.selu(x),
    "celu": lambda x: F.celu(x),
    "gelu": lambda x: F.gelu(x),
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": lambda x: F.silu(x),
    "mish": lambda x: F.mish(x),
    "glu": lambda x: F.glu(x, 1),
    "sigmoid": lambda x: x.sigmoid(),
    "logsigmoid": lambda x: F.logsigmoid(x),
    "tanh": lambda x: x.tanh(),
    "hardtanh": lambda x: F.hardtanh(x),
    "hardswish": lambda x: F.hardswish(x),
    "hardsigmoid": lambda x: F.hardsigmoid(x),
    "hardshrink": lambda x: F.hardshrink(x),
    "softshrink": lambda x: F.softshrink(x),
    "softplus": lambda x: F.softplus(x),
    "softsign": lambda x: F.softsign(x),
    "threshold": lambda x: F.threshold(x, 0.5, 2.0),
    "softmax": lambda rows: rows.softmax(-1),
    "softmax outer": lambda rows: rows.softmax(0),
    "softmax channels": lambda x: x.softmax(1),
    "log_softmax": lambda rows: rows.log_softmax(-1),
    "log_softmax channels": lambda x: x.log_softmax(1),
}
POINTWISE = {
    "add": lambda x, y: x + y,
    "add bias": lambda x, gamma: x + gamma[:, None, None],
    "add transposed": lambda x, y: x + y.mT,
    "mul": lambda x, y: x * y,
    "mul scale": lambda x, gamma: x * gamma[:, None, None],
    "div": lambda x, positive: x / positive,
    "div floor": lambda x, positive: x.div(positive, rounding_mode="floor"),
    "div integers": lambda integers: (integers // 7, integers % 7),
    "remainder": lambda x, positive: x % positive,
    "pow": lambda positive, y: positive**y,
    "pow scalar": lambda positive: positive**1.7,
    "exp": lambda x: x.exp(),
    "expm1": lambda rows: rows.expm1(),
    "log": lambda positive: positive.log(),
    "log1p": lambda rows: rows.abs().log1p(),
    "logit": lambda unit: unit.logit(),
    "logaddexp": lambda rows, rows2: rows.logaddexp(rows2),
    "xlogy": lambda x, positive: x.xlogy(positive),
    "rsqrt": lambda positive: positive.rsqrt(),
    "sin": lambda rows: rows.sin(),
    "atan2": lambda rows, rows2: rows.atan2(rows2),
    "erf": lambda rows: rows.erf(),
    "erfinv": lambda unit: unit.erfinv(),
    "lgamma": lambda positive: positive.lgamma(),
    "abs": lambda rows: rows.abs(),
    "round": lambda buffer: buffer.round(),
    "clamp": lambda x: x.clamp(-1, 1),
    "maximum": lambda x, y: x.maximum(y),
    "lerp": lambda rows, rows2: rows.lerp(rows2, 0.25),
    "addcmul": lambda rows, rows2, rows3: rows.addcmul(rows2, rows3),
    "where": lambda mask, x, y: x.where(mask, y),
    "masked_fill": lambda x, mask: x.masked_fill(mask, 0),
    "nan_to_num": lambda rows: rows.nan_to_num(),
    "compare": lambda data, other: data < other,
    "isfinite": lambda buffer: buffer.isfinite(),
    "logical_not": lambda mask: ~mask,
}
NORMS = {
    "layer_norm": lambda rows, weight, bias: F.layer_norm(rows, weight.shape, weight, bias),
    "layer_norm image": lambda x: F.layer_norm(x, x.shape[1:]),
    "rms_norm": lambda rows, weight: F.rms_norm(rows, weight.shape, weight),
    "batch_norm": lambda x, mean, variance, gamma, beta: F.batch_norm(x, mean, variance, gamma, beta, True),
    "batch_norm eval": lambda x, mean, variance, gamma, beta: F.batch_norm(x, mean, variance, gamma, beta),
    "batch_norm 1d": lambda rows, weight, bias: F.batch_norm(rows, None, None, weight, bias, True),
    "batch_norm 3d": lambda volume, gamma, beta: F.batch_norm(volume, None, None, gamma, beta, True),
    "group_norm": lambda x, gamma, beta: F.group_norm(x, x.shape[1] // 4, gamma, beta),
    "instance_norm": lambda x, gamma, beta: F.instance_norm(x, weight=gamma, bias=beta),
    "local_response_norm": lambda x: F.local_response_norm(x, 5),
    "normalize": lambda x: F.normalize(x),
    "weight_norm": lambda rows, weight: torch._weight_norm(rows, weight[None], 1),
    "renorm": lambda rows: rows.renorm(2, 0, 1.0),
}
LOSSES = {
    "cross_entropy": lambda rows, labels: F.cross_entropy(rows, labels),
    "cross_entropy smoothed": lambda rows, labels: F.cross_entropy(rows, labels, label_smoothing=0.1),
    "cross_entropy pixels": lambda x, pixel_labels, mean: F.cross_entropy(x, pixel_labels, mean),
    "cross_entropy soft": lambda x, soft: F.cross_entropy(x, soft),
    "nll_loss": lambda rows, labels: F.nll_loss(rows, labels),
    "mse_loss": lambda x, data: F.mse_loss(x, data),
    "l1_loss": lambda x, data: F.l1_loss(x, data),
    "smooth_l1_loss": lambda x, data: F.smooth_l1_loss(x, data),
    "huber_loss": lambda rows, buffer: F.huber_loss(rows, buffer),
    "binary_cross_entropy": lambda unit, soft: F.binary_cross_entropy(unit, soft),
    "bce_with_logits": lambda x, soft: F.binary_cross_entropy_with_logits(x, soft),
    "kl_div": lambda x, soft: F.kl_div(x, soft, reduction="batchmean"),
    "poisson_nll_loss": lambda x, soft: F.poisson_nll_loss(x, soft),
    "soft_margin_loss": lambda x, signs: F.soft_margin_loss(x, signs),
    "margin_ranking_loss": lambda x, y, signs: F.margin_ranking_loss(x, y, signs),
    "multi_margin_loss": lambda rows, labels: F.multi_margin_loss(rows, labels),
    "cosine_embedding_loss": lambda rows, rows2, row_signs: F.cosine_embedding_loss(rows, rows2, row_signs),
    "triplet_margin_loss": lambda rows, rows2, rows3: F.triplet_margin_loss(rows, rows2, rows3),
    "cosine_similarity": lambda x, y: F.cosine_similarity(x, y),
    "pairwise_distance": lambda rows, rows2: F.pairwise_distance(rows, rows2),
    "cdist": lambda rows, matrix: torch.cdist(rows, matrix),
}
WINDOWS = {
    "max_pool1d": lambda signal: F.max_pool1d(signal, 3, 2),
    "max_pool2d 2": lambda x: F.max_pool2d(x, 2),
    "max_pool2d 3": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max_pool3d": lambda volume: F.max_pool3d(volume, 2),
    "max_unpool2d": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "avg_pool1d": lambda signal: F.avg_pool1d(signal, 3, 2),
    "avg_pool2d 2": lambda x: F.avg_pool2d(x, 2),
    "avg_pool2d 3": lambda x: F.avg_pool2d(x, 3, 1, 1),
    "avg_pool3d": lambda volume: F.avg_pool3d(volume, 2),
    "lp_pool2d": lambda x: F.lp_pool2d(x, 2, 2),
    "avg_pool2d 3 twice": lambda x: F.avg_pool2d(F.avg_pool2d(F.gelu(x), 3, 1, 1), 3, 1, 1),
    "max_pool2d 5": lambda x: F.max_pool2d(x, 5, 1, 2),
    "max_pool2d 5 twice": lambda x: F.max_pool2d(F.max_pool2d(x, 5, 1, 2), 5, 1, 2),
    "adaptive_avg_pool2d 1": lambda x: F.adaptive_avg_pool2d(x, 1),
    "adaptive_avg_pool2d 7": lambda x: F.adaptive_avg_pool2d(x, 7),
    "adaptive_avg_pool2d 48": lambda x: F.adaptive_avg_pool2d(x, 48),
    "adaptive_avg_pool1d": lambda signal: F.adaptive_avg_pool1d(signal, 100),
    "adaptive_avg_pool3d": lambda volume: F.adaptive_avg_pool3d(volume, 5),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, 4),
    "adaptive_max_pool2d 1": lambda x: F.adaptive_max_pool2d(x, 1),
    "adaptive_max_pool2d 7": lambda x: F.adaptive_max_pool2d(x, 7),
    "adaptive_max_pool1d": lambda signal: F.adaptive_max_pool1d(signal, 100),
    "adaptive_max_pool3d": lambda volume: F.adaptive_max_pool3d(volume, 5),
    **{
        f"interpolate {mode} {scale}": resized(mode, scale)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        for scale in (2, 0.75)
    },
    "interpolate bilinear corners": resized("bilinear", 2, align_corners=True),
    "interpolate bilinear odd": lambda x: F.interpolate(x, (97, 97), mode="bilinear"),
    "interpolate bilinear 0.25": resized("bilinear", 0.25),
    "interpolate bilinear 20": lambda x: F.interpolate(x[..., :3, :3], (60, 60), mode="bilinear"),
    "interpolate nearest 20": lambda x: F.interpolate(x[..., :3, :3], (61, 61)),
    "interpolate bilinear antialias": resized("bilinear", 0.5, antialias=True),
    "interpolate linear": lambda signal: F.interpolate(signal, scale_factor=2, mode="linear"),
    "interpolate nearest 1d": lambda signal: F.interpolate(signal, scale_factor=2),
    "interpolate nearest 3d": lambda volume: F.interpolate(volume, scale_factor=1.5),
    "interpolate trilinear": lambda volume: F.interpolate(volume, scale_factor=1.5, mode="trilinear"),
    "grid_sample bilinear": sampled("bilinear", "zeros"),
    "grid_sample nearest": sampled("nearest", "border"),
    "grid_sample bicubic": sampled("bicubic", "reflection"),
    "affine_grid": lambda theta, data: F.affine_grid(theta, (len(theta), 1, *data.shape[2:]), False),
    "pad constant": lambda x: F.pad(x, (1, 2, 1, 2)),
    "pad reflect": lambda x: F.pad(x, (1, 2, 1, 2), "reflect"),
    "pad replicate": lambda x: F.pad(x, (1, 2, 1, 2), "replicate"),
    "pad circular": lambda x: F.pad(x, (1, 2, 1, 2), "circular"),
    "pad reflect 3": lambda x: F.pad(x.relu(), (3, 3, 3, 3), "reflect"),
    "pad replicate 8": lambda x: F.pad(x, (8, 8, 8, 8), "replicate"),
    "pad circular 3d": lambda volume: F.pad(volume, (1,) * 6, "circular"),
    "pad reflect 1d": lambda signal: F.pad(signal, (3, 3), "reflect"),
    "pad replicate 3d": lambda volume: F.pad(volume, (1,) * 6, "replicate"),
    "unfold": lambda x: F.unfold(x, 3, padding=1, stride=2),
    "unfold dilated": lambda x: F.unfold(x, 3, dilation=2, stride=3),
    "unfold patches": lambda x: F.unfold(x, 8, stride=8),
    "unfold method 32": lambda signal: signal[:, :16].unfold(2, 32, 1).sum(3),
    "unfold method": lambda signal: signal.unfold(2, 4, 2).contiguous(),
    "fold": lambda x: F.fold(x.flatten(2), (x.shape[2] + 1, x.shape[3] + 1), 2),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 4),
}
PRODUCTS = {
    "conv1d": lambda signal, filters, beta: F.conv1d(signal, filters[..., 0], beta),
    "conv2d": lambda x, filters, beta: F.conv2d(x, filters, beta, padding=1),
    "conv2d depthwise": lambda x, depthwise: F.conv2d(x, depthwise, padding=3, groups=x.shape[1]),
    "conv_transpose2d": lambda x, filters: F.conv_transpose2d(x, filters, stride=2),
    "linear": lambda rows, matrix, bias: F.linear(rows, matrix, bias),
    "matmul batched": lambda x, y: x @ y,
    "mv": lambda rows, weight: rows @ weight,
    "dot": lambda rows, rows2: rows.flatten() @ rows2.flatten(),
    "outer": lambda rows, weight: rows[:, 0].outer(weight),
    "einsum": lambda x, y: torch.einsum("nchw,ndhw->ncd", x, y),
    "attention causal": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "attention masked": lambda q, k, v, scores_mask: F.scaled_dot_product_attention(q, k, v, scores_mask),
    "rfft": lambda rows: torch.fft.irfft(torch.fft.rfft(rows.float()) * 2),
}
REDUCTIONS = {
    "sum inner": lambda rows: rows.sum(1),
    "sum outer": lambda rows: rows.sum(0),
    "sum middle": lambda x: x.sum(1),
    "sum all": lambda x: x.sum(),
    "sum mask": lambda mask: mask.sum(),
    "mean pixels": lambda x: x.mean((2, 3)),
    "mean per channel": lambda x: x.mean((0, 2, 3)),
    "nansum": lambda rows: rows.nansum(1),
    "prod": lambda positive: positive.prod(-1),
    "amax inner": lambda rows: rows.amax(1),
    "amax middle": lambda x: x.amax(1),
    "max inner": lambda rows: tuple(rows.max(1)),
    "max middle": lambda x: tuple(x.max(1)),
    "max all": lambda x: x.max(),
    "min outer": lambda rows: tuple(rows.min(0)),
    "aminmax": lambda buffer: tuple(buffer.aminmax()),
    "argmax inner": lambda buffer: buffer.argmax(1),
    "argmax middle": lambda data: data.argmax(1),
    "argmin all": lambda data: data.argmin(),
    "var inner": lambda rows: rows.var(1),
    "var_mean outer": lambda rows: torch.var_mean(rows, 0),
    "std all": lambda x: x.std(),
    "norm all": lambda x: x.norm(),
    "norm 1": lambda rows: rows.norm(1, 1),
    "logsumexp": lambda x: x.logsumexp(1),
    "any": lambda mask: mask.any(1),
    "all": lambda mask: mask.all(),
    "count_nonzero": lambda buffer: buffer.count_nonzero(1),
    "median": lambda rows: rows.median(1).values,
    "bincount": lambda column_picks: column_picks.flatten().bincount(),
    "histc": lambda buffer: buffer.float().histc(64, -4, 4),
}
SCANS_AND_SORTS = {
    "cumsum inner": lambda rows: rows.cumsum(1),
    "cumsum middle": lambda x: x.cumsum(1),
    "cumprod": lambda positive: positive.cumprod(-1),
    "cummax": lambda rows: rows.cummax(1).values,
    "logcumsumexp": lambda rows: rows.logcumsumexp(1),
    "diff": lambda x: x.diff(),
    "sort": lambda rows: tuple(rows.sort(dim=1, stable=True)),
    "argsort": lambda buffer: buffer.argsort(dim=1, stable=True),
    "topk": lambda rows: rows.topk(8).values.sum(-1),  # the order of equal values is not specified
    "bucketize": lambda buffer, mean: torch.bucketize(buffer, mean.cumsum(0)),
    "unique": lambda column_picks: column_picks.unique(),
}
INDEXING = {
    "embedding": lambda row_picks, rows: F.embedding(row_picks, rows),
    "embedding_bag": lambda row_picks, rows: F.embedding_bag(row_picks.view(-1, 8), rows),
    "one_hot": lambda labels, buffer: F.one_hot(labels, buffer.shape[1]),
    "index rows": lambda rows, row_picks: rows[row_picks],
    "index pairs": lambda rows, row_order, labels: rows[row_order, labels],
    "index channels": lambda x, channel_order: x[:, channel_order],
    "index mask": lambda x, mask: x[mask],
    "index_select rows": lambda rows, row_picks: rows.index_select(0, row_picks),
    "index_select channels": lambda x, channel_order: x.index_select(1, channel_order),
    "index_add": lambda rows, row_picks, rows2: rows.index_add(0, row_picks, rows2),
    "index_copy": lambda rows, row_order, rows2: rows.index_copy(0, row_order, rows2),
    "index_fill": lambda rows, labels: rows.index_fill(0, labels, 0),
    "index_put accumulate": lambda rows, row_picks, rows2: rows.index_put((row_picks,), rows2, True),
    "gather": lambda rows, column_picks: rows.gather(1, column_picks),
    "gather one": lambda rows, labels: rows.gather(1, labels[:, None]),
    "gather channels": lambda x, channel_picks: x.gather(1, channel_picks),
    "take": lambda rows, column_picks: rows.take(column_picks * len(rows)),
    "scatter": lambda rows, column_order, rows2: rows.scatter(1, column_order, rows2),
    "scatter value": lambda rows, labels: rows.scatter(1, labels[:, None], 1.0),
    "scatter_add": lambda rows, column_picks, rows2: rows.scatter_add(1, column_picks, rows2),
    "scatter_reduce": lambda rows, column_picks, rows2: rows.scatter_reduce(1, column_picks, rows2, "amax"),
    "masked_scatter": lambda x, mask, y: x.masked_scatter(mask, y),
    "nonzero": lambda mask: mask.nonzero(),
}
WRITES = {
    "cache index_copy_": lambda cache, positions, new: cache.index_copy_(2, positions, new),
    "cache index_add_": lambda cache, positions, new: cache.index_add_(2, positions, new),
    "cache index_fill_": lambda cache, positions: cache.index_fill_(2, positions, 0),
    "cache index_put_": lambda cache, positions, new: assigned(cache, (..., positions, slice(None)), new),
    "cache scatter_": lambda cache, positions, new: cache.scatter_(2, positions[:, None].expand_as(new), new),
    "cache slice": lambda cache, new: assigned(cache, (..., slice(8, 12), slice(None)), new),
    "cache select": lambda cache: assigned(cache, (0, 1), 0.0),
    "add_": lambda data, other: data.add_(other),
    "copy_": lambda data, other: data.copy_(other),
    "zero_": lambda data: data.zero_(),
    "masked_fill_": lambda data, mask: data.masked_fill_(mask, 0),
    "assign mask": lambda data, mask: assigned(data, mask, 0.0),
    "assign slice": lambda x, y: assigned(x.clone(), (slice(None), slice(4)), y[:, :4]),
    "assign every fourth": lambda buffer: assigned(buffer, (..., slice(1, None, 4)), 1.0),
    "add_ to every other": lambda data, other: data[..., ::2].add_(other[..., 1::2]),
    "read every fourth": lambda rows: rows[:, 1::4] * 2,
    "fill_diagonal_": lambda buffer: buffer.fill_diagonal_(0),
}
MOVES = {
    "cat outer": lambda x, y: torch.cat((x, y)),
    "cat channels": lambda x, y, z: torch.cat((x, y, z), 1),
    "cat inner": lambda rows, rows2: torch.cat((rows, rows2[:, 1:]), 1),
    "cat many": lambda rows: torch.cat(rows.chunk(32)[::-1], 1),
    "stack outer": lambda x, y: torch.stack((x, y)),
    "stack inner": lambda rows, rows2: torch.stack((rows, rows2), -1),
    "chunk": lambda x: [piece.contiguous() for piece in x.chunk(4, 1)],
    "unbind": lambda x: [piece * 2 for piece in x.unbind()],
    "slice": lambda x: x[:, :, 1:-1, 1:-1].clone(),
    "slice strided": lambda x: x[:, :, ::2, ::2].clone(),
    "select": lambda x: x[:, 0].clone(),
    "flip": lambda x: x.flip(3),
    "rot90": lambda x: x.rot90(1, (2, 3)),
    "roll": lambda x: x.roll((3, 3), (2, 3)),
    "roll flat": lambda rows: rows.roll(1),
    "repeat": lambda x: x.repeat(1, 2, 1, 1),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
    "repeat_interleave inner": lambda rows: rows.repeat_interleave(2, 1),
    "expand": lambda rows: rows[:, None].expand(-1, 4, -1).contiguous(),
    "clone": lambda x: x.clone(),
    "transpose": lambda rows: rows.t().contiguous(),
    "transpose heads": lambda q: q.transpose(1, 2).contiguous(),
    "permute": lambda x: x.permute(3, 2, 1, 0).contiguous(),
    "cast fp32": lambda x: x.float() if x.itemsize < 4 else x.bfloat16(),
    "cast fp8": lambda buffer: buffer.to(torch.float8_e4m3fn),
    "cast integers": lambda integers: integers.float(),
    "tril": lambda x: x.tril(),
    "triu": lambda rows: rows.triu(1),
    "diagonal": lambda x: x.diagonal(0, 2, 3).clone(),
    "diag_embed": lambda x: x[..., 0].diag_embed(),
    "trace": lambda rows: rows.trace(),
    "full_like": lambda data: torch.full_like(data, 2),
    "arange": lambda buffer: torch.arange(buffer.numel(), device=buffer.device),
}
CASES = (
    ACTIVATIONS
    | POINTWISE
    | NORMS
    | LOSSES
    | WINDOWS
    | PRODUCTS
    | REDUCTIONS
    | SCANS_AND_SORTS
    | INDEXING
    | WRITES
    | MOVES
)
RANDOM_CASES = {
    "dropout": lambda x: F.dropout(x, 0.1),
    "dropout2d": lambda x: F.dropout2d(x, 0.1),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.1, True),
    "rrelu": lambda x: F.rrelu(x, training=True),
    "gumbel_softmax": lambda rows: F.gumbel_softmax(rows),
    "rand_like": lambda data: torch.rand_like(data),
    "randn_like": lambda data: torch.randn_like(data),
    "randint_like": lambda column_picks: torch.randint_like(column_picks, 100),
    "bernoulli": lambda soft: soft.bernoulli(),
    "normal_": lambda buffer: buffer.normal_(),
    "uniform_": lambda buffer: buffer.uniform_(),
    "exponential_": lambda buffer: buffer.exponential_(),
    "multinomial": lambda buffer: buffer.softmax(1).multinomial(1),
}
