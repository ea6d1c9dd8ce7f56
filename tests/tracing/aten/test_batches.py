import pytest
import torch
from torch.utils._pytree import tree_map_only

from minifuser.tracing.aten import regions
from tests.support import DEVICE
from tests.support.tracing import check_with_inputs, counted, strict, values

SHAPES = [(8, 16), (16,), (4200,), (2, 4, 8), (64, 40), (8,), (24, 8)]


def tensors(seed, shapes=SHAPES, **options):
    return [values(*shape, seed=100 * seed + n, **options) for n, shape in enumerate(shapes)]


def launches_of(compiled, function, inputs):
    """In the second call, which takes the shortcut."""
    check_with_inputs(compiled, function, inputs)
    with counted() as growth:
        check_with_inputs(compiled, function, inputs)
    return growth.launches


def with_list_ops(weights, momenta, gradients, rate):
    torch._foreach_mul_(momenta, 0.9)
    torch._foreach_add_(momenta, gradients)
    torch._foreach_sub_(weights, torch._foreach_mul(momenta, 0.1))


def with_a_loop(weights, momenta, gradients, rate):
    factor = rate.sigmoid() / 4
    for weight, momentum, gradient in zip(weights, momenta, gradients, strict=True):
        momentum.mul_(0.9).add_(gradient)
        weight.sub_(factor * momentum)


def with_results(weights, momenta, gradients, rate):
    return [w - rate * g + m for w, m, g in zip(weights, momenta, gradients, strict=True)]


@pytest.mark.parametrize("step", [with_list_ops, with_a_loop, with_results])
def test_the_updates_of_many_tensors_are_one_launch(step):
    assert launches_of(strict(step), step, [tensors(0), tensors(1), tensors(2), values()]) == 1


def test_an_optimizer_that_loops_with_a_rate_of_one_element():
    def step(weights, squares, gradients, rate):
        for weight, square, gradient in zip(weights, squares, gradients, strict=True):
            square.mul_(square).addcmul_(gradient, gradient, value=0.1)
            weight.addcdiv_(gradient * rate, square.sqrt() + 1, value=-0.5)

    assert launches_of(strict(step), step, [tensors(0), tensors(1), tensors(2), values(1)]) == 1


def test_more_tensors_than_a_table_holds():
    def step(xs):
        for x in xs:
            x.mul_(3)

    assert launches_of(strict(step), step, [tensors(0, [(4 + n % 3 * 4,) for n in range(130)])]) == 2


@pytest.mark.parametrize("step", [with_a_loop, with_results])
def test_tensors_of_every_form_in_one_batch(step):
    def mixed(seed):
        odd = tensors(seed, [(7,), (3, 5), (0,), (1,), ()])
        return [
            *tensors(seed),
            *odd,
            values(6, 4, seed=seed).t(),
            values(9, seed=seed)[1:],
            values(8, 8)[::2],
        ]

    weights, found, expected = mixed(0), mixed(1), mixed(1)
    results = strict(step)(found, mixed(2), weights, values())
    torch.testing.assert_close((results, found), (step(expected, mixed(2), weights, values()), expected))


def test_a_later_call_has_other_alignments():
    compiled = strict(with_results)
    for offset in (0, 1, 0):
        lists = [[values(20, seed=3 * n + k)[offset : offset + 16] for n in range(7)] for k in range(3)]
        torch.testing.assert_close(compiled(*lists, values()), with_results(*lists, values()))


def test_an_update_reads_the_one_before_it():
    def step(xs):
        for before, x in zip(xs[-1:] + xs, xs, strict=False):
            x.add_(before)

    check_with_inputs(strict(step), step, [tensors(0, [(16,)] * 20)])


def test_a_shared_number_is_updated_too():
    def step(xs, count):
        old = count * 1
        count.add_(1)
        for x in xs:
            x.mul_(count).add_(old)

    for length in (7, 20):
        check_with_inputs(strict(step), step, [tensors(0, [(16,)] * length), values()])


def test_clipping_by_a_joint_norm():
    def step(xs):
        factor = (1 / torch.stack(torch._foreach_norm(xs)).norm()).clamp(max=1)
        for x in xs:
            x.mul_(factor)

    assert launches_of(strict(step), step, [tensors(0, SHAPES * 3)]) == 3


@pytest.mark.parametrize(("waiting", "launches"), [(1 << 20, 1), (0, 7)])
def test_the_casts_of_weights_and_of_their_gradients_share_launches(monkeypatch, waiting, launches):
    def function(x, weights):
        for weight in weights:
            x = x @ weight.to(torch.bfloat16) * 2
        return x

    def run(wrap):
        x, weights = values(4, 16, dtype=torch.bfloat16, grad=True), tensors(0, [(16, 16)] * 7, grad=True)
        with counted() as forward:
            y = wrap(function)(x, weights)
        with counted() as backward:
            gradients = torch.autograd.grad(y, weights, torch.ones_like(y, device=DEVICE))
        return tree_map_only(torch.Tensor, torch.detach, (y, gradients)), (
            forward.launches,
            backward.launches,
        )

    monkeypatch.setattr(regions, "MAX_WAITING_CASTS", waiting)
    found, counts = run(strict)
    torch.testing.assert_close(found, run(lambda f: f)[0], rtol=0, atol=0)
    assert counts == (7 + 1, 7 + launches)


def norm_with_list_ops(gradients):
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))


def clip_with_a_loop(gradients):
    total = sum(x.square().sum() for x in gradients).sqrt()
    for x in gradients:
        x.mul_((1 / total).clamp(max=1))
    return total


def scale_each_by_its_own(gradients):
    return [x / (x.abs().amax() + x.abs().sum()) for x in gradients]


def step_by_a_trust_ratio(weights):
    for x in weights:
        update = x.tanh()
        x.sub_(x.norm() / update.norm() * update, alpha=0.1)


@pytest.mark.parametrize(
    ("step", "most"),
    [(norm_with_list_ops, 2), (clip_with_a_loop, 4), (scale_each_by_its_own, 2), (step_by_a_trust_ratio, 2)],
)
def test_the_totals_of_many_tensors_are_one_launch(step, most):
    assert launches_of(strict(step), step, [tensors(0, SHAPES * 3)]) <= most


@pytest.mark.parametrize("is_joint", [True, False])
def test_half_totals_are_not_rounded_between_launches(is_joint):
    def step(xs):
        squares = [x.square().sum() for x in xs]
        for x, own in zip(xs, squares, strict=True):
            x.div_((sum(squares) / len(xs) if is_joint else own).sqrt())

    xs = [torch.full((64,), 64.0, dtype=torch.float16, device=DEVICE) for _ in range(7)]
    strict(step)(xs)
    assert all((x == 1 / 8).all() for x in xs)


def test_counts_are_updated_in_one_launch():
    def step(counts):
        for count in counts:
            count += 1

    assert launches_of(strict(step), step, [[torch.tensor(n, device=DEVICE) for n in range(20)]]) == 1
