"""What is saved, grouped, updated in place and reused across a whole graph, and the bodies of its ops."""

import pytest
import torch
from support.against_eager import check, compile_with_boxlift, run_against_eager
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import boxlift
from boxlift.fusion import fuser
from boxlift.fusion.inlining import inline


def meta(*shape, **settings):
    return torch.empty(shape, device="meta", **settings)


def whole(*shape):
    return torch.randint(-4, 5, shape).float()


def test_the_backward_recomputes_cheap_values():
    x, saved = torch.randn(8, 16, dtype=torch.bfloat16, requires_grad=True), []

    def function(x):
        return x.float().T.sin().transpose(0, 1).exp().to(x.dtype).sum()

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = compile_with_boxlift(function)(x)
    assert sum(each.nbytes for each in saved) == x.nbytes
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(function(x), x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.float().T.log_softmax(1),
        lambda x: functional.hardswish(x.float() * 2).exp(),
        lambda x: (x.float() * 2).split([4, 60], 1)[1].sin(),
    ],
    ids=["copy", "hardswish", "split_with_sizes"],
)
def test_ops_that_inductor_lacks_are_recomputed_too(function):
    x, saved = torch.randn(64, 64, dtype=torch.bfloat16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = compile_with_boxlift(lambda x: function(x).sum())(x)
    assert sum(each.nbytes for each in saved) < 1.1 * x.nbytes
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(function(x).sum(), x))


def test_the_readers_of_one_large_value_run_before_another_is_made():
    def function(x):
        first, second = x.cumsum(0), x.cumsum(1)
        return first @ first[0].cumsum(0), second

    x = meta(4096, 4096)
    assert boxlift.explain(function, x).peak_bytes < 1.01 * x.nbytes


def test_a_large_gradient_is_made_when_little_else_is_alive():
    def loss(x, wide, square):
        return (torch.relu(x @ wide) @ square).sum()

    x, wide, square = (meta(*shape, requires_grad=True) for shape in [(512, 64), (64, 8192), (8192, 8192)])
    log = boxlift.explain(lambda *args: loss(*args).backward(), x, wide, square)
    # The hidden values are needed for the largest gradient. Their own gradient has been used up by then.
    assert log.peak_bytes < square.nbytes + 1.5 * 512 * 8192 * 4


def test_a_norm_of_a_sum_over_another_axis_is_one_more_kernel():
    log = check(lambda x: functional.normalize(x.sum(1), dim=-1), whole(4, 24, 40), exact=False)
    assert len(log.launches) <= 2


def test_the_work_of_fusing_an_iteration_grows_with_its_steps_and_not_their_square(monkeypatch):
    def inlinings(steps):
        def balanced(x):
            columns = x[:1]
            for _ in range(steps):
                columns = (x - (x - columns).logsumexp(1, keepdim=True)).logsumexp(0, keepdim=True)
            return columns

        calls = []
        monkeypatch.setattr(fuser, "inline", lambda *args: calls.append(None) or inline(*args))
        boxlift.explain(balanced, torch.empty(8, 16, device="meta"))
        return len(calls)

    assert inlinings(8) < 5 * inlinings(2)


def test_nothing_is_recomputed_from_an_input_that_the_forward_updates():
    def function(w, count):
        result = w * (count + 1)
        count.add_(5)
        return result

    w = torch.ones(8, requires_grad=True)
    (found,) = torch.autograd.grad(compile_with_boxlift(function)(w, torch.zeros(8)).sum(), w)
    assert torch.equal(found, torch.ones(8))


@pytest.mark.parametrize("retains", [False, True])
def test_a_gradient_overwrites_a_saved_tensor_unless_the_graph_is_retained(retains):
    x, ones = whole(8, 8).requires_grad_(), torch.ones(8, 8)
    result = compile_with_boxlift(lambda x: (x @ x).square())(x)
    for _ in range(1 + retains):
        with boxlift.record() as log:
            found = torch.autograd.grad(result, x, ones, retain_graph=retains)
        torch.testing.assert_close(found, torch.autograd.grad((x @ x).square(), x, ones))
    (launch, *_) = log.launches
    addresses = [each.ctypes.data for each in launch.args if getattr(each, "ndim", 0)]
    assert len(addresses) - len(set(addresses)) == (not retains)


@pytest.mark.parametrize("refused_at_the_call", [False, True])
def test_ops_fuse_across_a_matmul_that_stays_in_pytorch(refused_at_the_call):
    def function(x, gate, up):
        return torch.relu(x @ gate) * (x @ up)

    # Only the call's sizes show that a matmul is empty.
    k = 0 if refused_at_the_call else 8
    inputs = [whole(*shape).half() for shape in ((8, k), (k, 16), (k, 16))]
    options = {} if refused_at_the_call else {"use_templates": False}
    assert len(check(function, *inputs, fallbacks=["aten.mm.default"] * 2, **options).launches) == 1


def test_an_op_in_pytorch_moves_up_so_that_readers_of_one_tensor_fuse():
    def function(x, y):
        first = (x + 1).cumsum(0)
        return first, x * y.cumsum(0)

    log = check(function, whole(8, 16), whole(8, 16), fallbacks=["aten.cumsum.default"] * 2)
    assert [launch.bytes for launch in log.launches] == [4 * 8 * 16 * 4]


def test_a_widened_value_is_recomputed_rather_than_stored():
    def function(x):
        wide = x.float()
        return (wide * (wide * 2).half().cumsum(0)).half()

    x = meta(64, 64, dtype=torch.float16)
    assert [launch.bytes for launch in boxlift.explain(function, x).launches] == [2 * x.nbytes, 3 * x.nbytes]


def test_a_value_is_not_recomputed_from_an_input_that_has_changed():
    def function(x):
        old = x * 2
        x.add_(1)
        return old + x.cumsum(0), old

    check(function, whole(8, 4), fallbacks=["aten.cumsum.default"])


def test_random_ops_keep_their_order():
    def function(x):
        first = torch.poisson(x * x)
        return first, x * torch.poisson(torch.full_like(x, 3))

    results = []
    for each in function, compile_with_boxlift(function):
        torch.manual_seed(1)
        results.append(each(torch.arange(16.0)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_result_takes_the_memory_of_a_dead_value():
    x = whole(16, 16)
    assert check(lambda x: x.cumsum(0) + 1, x, fallbacks=["aten.cumsum.default"]).peak_bytes == x.nbytes


@pytest.mark.parametrize(
    "rest",
    [lambda t: t + t.T, lambda t: t + t[:1], lambda t: (t + 1, t[0]), lambda t: (t + 1).cumsum(0) * t],
    ids=["transposed", "broadcast", "returned", "read later"],
)
def test_memory_that_is_still_read_is_not_overwritten(rest):
    def function(x):
        return rest(x.cumsum(0))

    x = whole(80, 80)
    torch.testing.assert_close(compile_with_boxlift(function)(x), function(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    "alias",
    [lambda t: t.unsafe_split_with_sizes([4])[0], lambda t: t.dequantize()],
    ids=["split", "dequantize"],
)
def test_an_alias_that_no_schema_declares_is_not_overwritten(alias):
    def function(x):
        sums = x.cumsum(0)
        kept = alias(sums)
        return (alias(x) * 2).cumsum(1), (sums * 2).cumsum(1) + kept

    run_against_eager(compile_with_boxlift(function), function, [whole(4, 8)], "cpu")


@torch.library.custom_op("boxlift_tests::write_row", mutates_args=["cache"])
def write_row(cache: torch.Tensor, row: torch.Tensor) -> None:
    cache[1] = row


def write_twice(cache, at, row):
    cache.index_reduce_(0, at, row[None] + 1, "amax")
    between = cache[:2] * 2
    cache[2:].index_reduce_(0, at, row[None], "amin")
    return between + cache[2:4]


def write_by_custom_op(cache, at, row):
    write_row(cache, row + 1)
    return cache[:2] * 2


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(
    ("function", "fallbacks"),
    [
        (write_twice, ["aten.index_reduce_.default"] * 2),
        (write_by_custom_op, ["boxlift_tests.write_row.default"]),
    ],
)
def test_pytorch_writes_straight_to_an_input(function, fallbacks):
    cache = whole(65, 8)[1:]
    log = check(function, cache, torch.tensor([1]), whole(8), fallbacks=fallbacks)
    assert log.peak_bytes < cache.nbytes // 4


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("is_read_later", [False, True])
def test_pytorch_overwrites_only_a_dead_value(is_read_later):
    def function(x, at):
        old = x + 1
        new = old.index_reduce(0, at, x[:1], "prod")
        return new - old if is_read_later else new

    op = "aten.index_reduce.default" if is_read_later else "aten.index_reduce_.default"
    check(function, whole(8, 8), torch.tensor([3]), fallbacks=[op])


@torch.compiler.nested_compile_region
def layer(x):
    return (x * 2).relu() + 1


def branches(x):
    return torch.cond(x.sum() > 0, lambda x: x * 3, lambda x: -x, (x,))


def loop(x):
    return torch.while_loop(lambda x: x.amax() < 20, lambda x: (x.abs() * 2,), (x,))[0]


@pytest.mark.parametrize(
    "function", [lambda x: layer(layer(x)), branches, loop], ids=["region", "cond", "loop"]
)
def test_the_bodies_of_higher_order_ops_are_compiled(function):
    compiled = compile_with_boxlift(function)
    for value in -2.0, 30.0:
        x = torch.full((4, 4), value, requires_grad=function is not loop)
        with boxlift.record() as log:
            found = compiled(x)
        assert torch.equal(found, function(x)) and found is not x
        assert log.launches and not log.fallbacks
        if x.requires_grad:
            torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (found, function(x))))
    assert not boxlift.explain(function, x.detach()).fallbacks


def test_a_checkpointed_op_is_recomputed_and_logged():
    def block(x):
        return functional.scaled_dot_product_attention(x * 2, x, x).relu()

    x = torch.randn(1, 2, 8, 16, requires_grad=True)
    with boxlift.record() as log:
        loss = compile_with_boxlift(lambda x: checkpoint(block, x, use_reentrant=False))(x).sum()
        found = torch.autograd.grad(loss, x)
    assert ["backward" in each.op for each in log.fallbacks if "attention" in each.op] == [False, False, True]
    torch.testing.assert_close(found, torch.autograd.grad(block(x).sum(), x))


def test_pytorch_writes_straight_to_an_input_that_its_op_returns():
    assert not check(lambda x: x.cumsum_(0), whole(6, 8), fallbacks=["aten.cumsum_.default"]).launches
