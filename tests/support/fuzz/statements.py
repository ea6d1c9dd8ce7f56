"""The statements that random PyTorch programs are made of. One that eager refuses is drawn again.

Operands: {a} is any value, {b} has its shape, and {c} has its shape and other memory. {t} is a value to
update, and then {b} and {c} follow it; {u} is one that needs no gradient.
New names: {v}, {v2}, ... are values, {o} is a value whose strides are promised, {d} and {d2} are random
draws, and {p} is a bool tensor that no rounding can change.
Inputs: x, y, the buffer s and `mask` are n x m, w is m x m, and `cache` is 2 x n x m. `pos` holds two
different indices below 4, and `one` is a differentiable [1.0].
"""

POINTWISE = [
    "{v} = {a} + {b}",
    "{v} = {a} * {b}",
    "{v} = {a}.sin() * {b}.tanh()",
    "{v} = {a} * 0.5",
    "{v} = {a}.clone()",
    "{v} = F.gelu({a})",
    "{v} = F.silu({a}) - {b}",
    "{v} = torch.where(mask, {a}, {b})",
    "{v} = torch.ones_like({a}).tril() + {b}",
    "{v} = torch.zeros_like({a})",
    "{v} = {a} + {b}[1].expand_as({a})",
    "{v} = {a} / {a}.shape[0]",
    "{v} = {a}.reshape(2, -1).flip(0).reshape({a}.shape)",
    "{v} = torch.cat([{a}[2:], {b}[:2]])",
    "{v} = torch.stack([{a}, {b}])",
    "{v} = {a}.roll(1, -1)",
    "{v} = ({a}.detach().view(torch.int16) | 0).view({a}.dtype) * {b}",
    "{v} = {a}.index_select(-1, pos)",
    "{v} = {a} - {b}.mean(0)",
    "{v} = {a}.sum(-1, keepdim=True) / 4",
    "{v} = {a}.softmax(-1)",
    "{v} = F.layer_norm({a}, {a}.shape[-1:], {b}[0].clone(), eps=0.1)",
    "{v} = {a} * torch.var_mean({b}, 1, keepdim=True)[1]",
    "{v} = F.silu(F.group_norm({a}.unflatten(1, (4, -1)), 2, {b}[0, :4].clone(), eps=0.1)).flatten(1)",
    "{v} = F.batch_norm({a}, None, None, {b}[0].clone(), None, True, eps=0.1).tanh()",
    "{v} = {a} * {b}.unflatten(1, (2, -1)).square().mean(-1).tanh().mean(-1, keepdim=True)",
    "{v} = {a}.softmax(-1).roll(2, 0)",
    "{v} = torch.cat([{a}.softmax(-1), {b} - {b}.mean(-1, keepdim=True)], 0)",
    "{v} = {a}.log_softmax(-1).gather(-1, pos.expand({a}.shape[0], 2))",
]
# For fp64 alone, where a near tie is rare.
DISCONTINUOUS = [
    "{v} = {a}.relu()",
    "{v} = F.batch_norm({a}, None, None, {b}[0].clone(), {b}[1].clone(), True, eps=0.1).relu()",
    "{v} = torch.maximum({a}, {b} * 0.5)",
    "{v} = {a} - {b}.amax(-1, keepdim=True)",
    "{v} = {a}.max(0).values",
    "{v} = {a}.masked_fill({b} > 0.3, 0.7)",
    "{v} = {a}.clamp(-0.6, 0.7)",
    "{v} = F.adaptive_max_pool1d(torch.cat([{a}, {b}[:, :3]], 1), {a}.shape[-1])",
    "{v} = {a}.sort(dim=-1, stable=True).values",
    "{v}, {v2} = {a}.chunk(2, -1)\n{v3} = {v}.sort(dim=0, stable=True).values + {v2}.sin()",
]
# Whichever element wins a near tie, the gradient that reaches `one` is the same.
ROUNDING = [
    "{v} = F.gelu({a}.detach().abs() + one).amax(-1, keepdim=True)",
    "{v} = ({a}.detach().sin() * one).amin()",
    "{v} = ({a}.detach() * 0.3 + one).max()",
    "{v} = ({a}.detach() * one).sigmoid().amax(0)",
    "{v} = {a}.float().softmax(-1).to({a}.dtype)",
    "{p} = ({a} == {a}.amax(-1, keepdim=True)).any(-1)",
    "{v} = F.gelu({a})\n{v2} = {v} @ w\n{p} = ({v} == {v}.max()).any()",
    "{p} = {a}.masked_fill(mask, -777.7) == -777.7",
    "{p} = torch.where(mask, {a}.sigmoid(), -0.3) == -0.3",
    "{p} = {a}.clamp(max=0.7) <= 0.7",
    "{p} = {a}.clamp(min=0.3) >= 0.3",
    "{p} = torch.full_like({a}, 0.1) == 0.1",
]
VIEW_SUFFIXES = [
    ".t()",
    ".transpose(0, -1)",
    "[1]",
    "[1:]",
    "[..., ::2]",
    "[..., 1:5]",
    "[:, 2]",
    ".diagonal()",
    ".view(-1)",
    ".unflatten(-1, (2, -1))",
    "[None].permute(2, 0, 1).squeeze(1)",
    "[:]",
]
VIEWS = ["{v} = {a}" + suffix for suffix in VIEW_SUFFIXES]
SPLITS = [
    "{v}, {v2} = {a}.chunk(2, -1)",
    "{v}, {v2} = {a}.split([2, {a}.shape[0] - 2])",
    "{v}, {v2} = {a}.unflatten(-1, (2, -1)).unbind(-2)",
    "{v}, {v2} = {a}.tensor_split(2, -1)",
    "{v}, {v2} = {a}.chunk(2, -1)\n{v3} = {v}.cumsum(-1) * {v2}.cos()",
    "{v}, {v2} = ({a} * {b}).split([3, {a}.shape[-1] - 3], -1)\n{v3} = {v}.t() @ {v2}.tanh() / 4",
    "{v}, {v2} = {a}[:2].unbind()\n{v3} = {v}.sin() + {v2}.cumsum(0)",
]
LAYOUTS = [
    "{o} = {a}.new_empty_strided({a}.shape, ({a}.shape[1] + 2, 1))\n{o}.copy_({a})",
    "{o} = torch.empty_strided({a}.shape, (2, 2 * {a}.shape[0]), dtype={a}.dtype, device={a}.device)\n"
    "{o}.copy_({a}.sin())",
    "{o} = {a}.clone(memory_format=torch.contiguous_format)",
    "{o} = {a}.t().clone(memory_format=torch.contiguous_format).t()",
]
LIBRARY = [
    "{v} = {a} @ w",
    "{v} = {a}.tanh() @ w.t()",
    "{v} = F.linear({a}, w, w[0])",
    "{v} = {a}.tanh() @ {b}.cos().t() / 4",
    "{v} = {a}.cumsum(-1) / 2",
    "{v}, {v2} = {a}.tanh(), {b}.tanh()\n{v3} = {v} @ {v2}.t() / 4",
    "{v} = F.avg_pool2d({a}[None], 3, 1, 1)[0]",
    "{v} = F.conv1d({a}[:, None], w[:1, None, :3], w[1, :1], padding=1)[:, 0]",
    "{v} = F.conv2d({a}[None, None], w[None, None, :3, :3], padding=1)[0, 0]",
    "{v} = F.interpolate({a}[None, None], scale_factor=2.0, mode='bilinear')[0, 0, ::2, 1::2]",
    "{v} = F.interpolate({a}[None], scale_factor=2.0)[0]",
    "{v} = F.interpolate({a}[None], scale_factor=1.5, mode='nearest')[0, :, : {a}.shape[-1]]",
    "{v} = F.interpolate({a}[None, None, 1:, 2:], {a}.shape, mode='bilinear', align_corners=True)[0, 0]",
    "{v} = F.pad({a}[None], (2, -2, -1, 1), 'reflect')[0]",
    "{v} = F.pad({a}[:, 3:], (1, 2), 'replicate')",
    "{v} = F.pad({a}[None, 1:, 2:], (1, 1, 0, 1), 'circular')[0]",
    "{v} = F.adaptive_avg_pool2d(torch.cat([{a}, {b}[:3]])[None, :, 1:], {a}.shape)[0]",
    "{v} = F.fold(F.unfold({a}[None], 2, padding=1).tanh(), {a}.shape, 2, padding=1)[0] / 4",
    "{v} = F.pad({a}, (1, 1)).unfold(-1, 3, 1).sin().mean(-1)",
]
# A view of a repeated expression outlives the last use of the first.
REPEATS = [
    "{v} = {a} @ w\n{v2} = ({a} @ w)" + view + "\n{v3} = " + use + "\n{v4} = {v2} + {v3}"
    for view in (".diagonal()[:, None]", ".diagonal(1)[:1]", "[1]", ".unfold(-1, 2, 2)[:, 0, :1]")
    for use in ("({v} * 0.5) @ w.detach()", "({v} + 1).cumsum(-1) / 4", "{v}.detach().tanh().cumsum(0)")
]
# An operand that overlaps its target has no defined result in eager, so it is {c} or a new tensor.
UPDATES = [
    "{t}.add_({b} * 0.5)",
    "{t}.add_(1)",
    "{t}.sub_({c})",
    "{t}.mul_(0.5).add_({c}).sub_(0.25)",
    "{t}.copy_({b}.clone())",
    "{t}.copy_({c})",
    "{t}.lerp_({c}.detach(), 0.25)",
    "{t}.tanh_()",
    "{t}[1:3].mul_(0.5)",
    "{t}[0].zero_()",
    "{t}[1:] = {t}[:-1].clone()",
    "{t}[..., 1] = {c}[..., 0]",
    "{t}.t()[::2] += 1",
    "{t}.diagonal().fill_(0.5)",
    "{t}.masked_fill_(mask, 0.25)",
    "{t}[:, pos] = {b}[:, :2].sin()",
    "{t}.index_copy_(-1, pos, {c}[..., :2])",
    "{t}.index_put_((pos,), {b}[:2] * 2)",
    "{t}.index_put_((pos,), {c}[:2], accumulate=True)",
    "{t}.index_add_(0, pos, {b}[:2].cos())",
    "{t}.scatter_(1, pos.expand({t}.shape[0], 2), {b}[:, :2].tanh())",
    "{t}[mask] = 0.25",
    "{t}[pos] = {t}[pos.flip(0)] * 0.5",
    "{t}[1:].index_copy_(1, pos[:1], {t}[:-1].mean(1, keepdim=True))",
    "{t}.index_fill_(-1, pos, 0.5)",
    "{t}.scatter_add_(1, pos[:1].expand_as({b}), {b}.tanh() / 4)",
    "for each in ({u}, {c}): each.sub_(each.sin() / (each.sin().norm() + 1))",
    "torch._foreach_add_([{t}], [{b}.clone()])",
    "torch._foreach_mul_([{u}, {c}], 0.5)",
    "torch._foreach_mul_([{u}, {c}], 0.5)\ntorch._foreach_add_([{u}, {c}], 0.25)",
    "{u}.mul_(0.75)\n{v}, {v2} = {b}.sin(), {c}.sin()\n{c}.mul_(0.75)",
    "torch._foreach_lerp_([{u}], [{c}.detach()], 0.25)",
    "halve_and_add_({u}, {c}.detach())",
    "halve_and_add_({u}[1], {b}[0].detach().sin())",
    "with torch.no_grad(): {u}.mul_(0.75).add_({c}, alpha=0.25)",
    "cache[1][:, pos] = {a}[:, :2].detach() * 2",
    "cache[0, 1:3].copy_({a}[:2].detach().sin())",
    "cache.index_copy_(2, pos, {a}[:, :2].detach().repeat(2, 1, 1))\n{v} = cache.sum(0)",
]
# The value from before an update is read after it, or by the backward pass.
OLD_VALUES = [
    "{v} = {u}.clone()\n{v2} = {c} * {v}\n{u}.add_(1)",
    "{v} = {c}.sin() * {u}.clone()\nwith torch.no_grad(): {u}.lerp_({c}, 0.25)",
    "{v} = {c} * ({u} + 1).sin()\n{u}.mul_(0.5)",
    "{v} = {t}.clone()\n{t}[:, pos] = {c}[:, :2]\n{v2} = {v} * {t}",
    "{v} = {u}[1].clone()\n{u}.index_add_(0, pos, {c}[:2].detach())\n{v2} = {v} * {c} + {u}",
]
# One input is updated and the other read, which matters where they share memory.
CROSS_READS = ["x.add_(1)\n{v} = x + y", "{v} = y.sin()\nx[1:].mul_(0.5)\n{v2} = {v} + y"]
NOISES = [
    "torch.rand_like({a})",
    "torch.randn_like({a})",
    "torch.randn({a}.shape, dtype={a}.dtype, device={a}.device)",
    "torch.bernoulli(torch.full_like({a}, 0.5))",
    "torch.empty_like({a}).bernoulli_(0.5)",
    "torch.empty_like({a}).exponential_()",
    "torch.empty_like({a}).uniform_()",
    "torch.randint_like({a}, 3)",
]
# Dropout's operand is never 0, so that its result shows the mask.
DRAWS = [
    *("{d} = " + noise + "\n{v} = {a} * {d}" for noise in NOISES),
    *("{d} = " + noise + "\n{d2} = " + noise + "\n{v} = {a} * {d} + {b} * {d2}" for noise in NOISES),
    *2 * ["{d} = F.dropout({a}.cos() + 2, 0.4)", "{d} = F.dropout({a}.sigmoid(), 0.5)\n{v} = {d} @ w"],
    *2 * ["{d} = F.dropout({a}.sigmoid())\n{d2} = F.dropout({b}.sigmoid())\n{v} = {d2} + 2 * {d}"],
]
# Linear in x and y, whatever is drawn, so that the draws need not be returned.
LINEAR = [
    *("{v} = {a} * " + noise for noise in NOISES),
    *("{v} = ({a} * " + noise + ") @ w" for noise in NOISES),
    *4 * ["{v} = F.dropout({a}, 0.4)", "{v} = {b} + 2 * {a}"],
    *2 * ["{v} = F.dropout({a})\n{v2} = F.dropout({b})\n{v3} = {v2} + 2 * {v}"],
    "{v} = {a} @ w",
    "{v} = {a}.cumsum(-1) / 2",
    "{v} = {a} - {b}.mean(0)",
    "{v} = {a}.flip(0)",
]
