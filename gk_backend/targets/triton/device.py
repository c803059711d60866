"""The device functions that generated kernels import as `gk`: where eager PyTorch and Triton's operators differ."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def nonzero(divisor: tl.tensor) -> tl.tensor:
    """Dividing by 0 is undefined even in a lane that nothing reads."""
    return tl.where(divisor == 0, 1, divisor)


@triton.jit
def shift_left(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    fits = (count >= 0) & (count < a.dtype.primitive_bitwidth)
    return tl.where(fits, a << tl.where(fits, count, 0), 0)


@triton.jit
def shift_right(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    fits = (count >= 0) & (count < a.dtype.primitive_bitwidth)
    return a >> tl.where(fits, count, a.dtype.primitive_bitwidth - 1)


@triton.jit
def integer_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    base, exponent = tl.broadcast(base, exponent)
    vanishes = (exponent < 0) & (base != 1) & (base != -1)
    power = tl.where(vanishes, 0, 1).to(base.dtype)
    for _ in range(base.dtype.primitive_bitwidth - 1):
        power = tl.where((exponent & 1) != 0, power * base, power)
        base = base * base
        exponent = exponent >> 1
    return power


@triton.jit
def clamp(position: tl.tensor, extent: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(position, 0), extent)


@triton.jit
def assert_if_interpreted(condition: tl.tensor, message: tl.constexpr, mask: tl.tensor) -> None:
    """A GPU asserts at the kernel's end. The interpreter raises here, where it has the culprit at hand."""


@triton.jit
def check_index(index: tl.tensor, low: tl.tensor, size: tl.tensor, live: tl.tensor, message: tl.constexpr) -> tl.tensor:
    """Which lanes are in range."""
    valid = (index >= low) & (index < size)
    assert_if_interpreted(valid, message, live)
    return valid


@triton.jit
def check_divisor(divisor: tl.tensor, live: tl.tensor, message: tl.constexpr) -> tl.tensor:
    valid = divisor != 0
    assert_if_interpreted(valid, message, live)
    return valid


@triton.jit
def zero_unless(condition: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(condition, x, tl.zeros([], x.dtype))


@triton.jit
def fresh_sums(strip: tl.tensor, rows: tl.constexpr, columns: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Zeros that Triton does not see as such. It would start a product from whatever is added to it afterwards."""
    return tl.broadcast_to((strip < 0).to(dtype), [rows, columns])


@triton.jit
def not_unrolled(steps: tl.constexpr) -> tl.tensor:
    """Unrolled, a loop would load the operands of all its steps at once. The grid has one dimension."""
    return steps * tl.num_programs(1)


@triton.jit
def every_nth_column(x: tl.tensor, first: tl.tensor, halvings: tl.constexpr) -> tl.tensor:
    """A thread holds neighbouring columns, so it picks among its own registers."""
    for bit in tl.static_range(halvings):
        even, odd = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
        x = tl.where((first >> bit & 1) != 0, odd, even)
    return x


@triton.jit
def every_nth_row(x: tl.tensor, first: tl.tensor, halvings: tl.constexpr) -> tl.tensor:
    """Rows may have to change threads. All splits come before any choice, so that this happens outside the loop."""
    if halvings > 0:
        even, odd = tl.split(tl.permute(tl.reshape(x, [x.shape[0] // 2, 2, x.shape[1]]), [0, 2, 1]))
        even, odd = every_nth_row(even, first >> 1, halvings - 1), every_nth_row(odd, first >> 1, halvings - 1)
        x = tl.where((first & 1) != 0, odd, even)
    return x


@triton.jit
def widened(x: tl.tensor, columns: tl.constexpr) -> tl.tensor:
    """A matrix, side by side with copies of itself."""
    copies = tl.broadcast_to(x[:, None, :], [x.shape[0], columns // x.shape[1], x.shape[1]])
    return tl.reshape(copies, [x.shape[0], columns])


@triton.jit
def narrowed(x: tl.tensor, columns: tl.constexpr) -> tl.tensor:
    """The first columns of a matrix."""
    pieces = tl.reshape(x, [x.shape[0], x.shape[1] // columns, columns])
    return tl.sum(tl.where(tl.arange(0, pieces.shape[1])[None, :, None] == 0, pieces, 0.0), 1)


@triton.jit
def without_history(x: tl.tensor) -> tl.tensor:
    """Triton lays out a factor for the narrowest load behind it, and then cannot multiply it in float64."""
    return tl.sum(x[:, :, None], 2)


@triton.jit
def to_tf32(x: tl.tensor) -> tl.tensor:
    """`tl.dot` drops the low bits, and half a unit more makes that round to the nearest."""
    return tl.where(x == x, (x.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def compensated_step(total: tl.tensor, lost: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Kahan's sum. One that is not finite has lost nothing."""
    term = x + lost
    after = total + term
    lost = term - (after - total)
    return after, tl.where(lost - lost == 0, lost, 0.0)


@triton.jit
def exponentials_step(top: tl.tensor, total: tl.tensor, x: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Equal infinities have no difference, so a row may start with -inf."""
    ratio = tl.where(x == top, 1.0, libdevice.exp(-tl.abs(x - top)))
    rises = live & (x > top)
    return tl.where(rises, x, top), tl.where(rises, total * ratio + 1.0, tl.where(live, total + ratio, total))


@triton.jit
def exponentials_about(top: tl.tensor, total: tl.tensor, centre: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 0.0, total * libdevice.exp(top - centre))


@triton.jit
def squares_step(
    count: tl.tensor, mean: tl.tensor, total: tl.tensor, x: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    offset = tl.where(live, x - mean, 0.0)
    step = tl.div_rn(offset, count + 1.0)
    return tl.where(live, count + 1.0, count), mean + step, total + offset * (offset - step)


@triton.jit
def offsets_about(count: tl.tensor, mean: tl.tensor, total: tl.tensor, centre: tl.tensor) -> tl.tensor:
    return count * (mean - centre)


@triton.jit
def squares_about(count: tl.tensor, mean: tl.tensor, total: tl.tensor, centre: tl.tensor) -> tl.tensor:
    return total + count * (mean - centre) * (mean - centre)


@triton.jit
def _signed_nans(value: tl.tensor, negative: tl.constexpr) -> tl.tensor:
    """On integers, because float instructions need not keep the sign of a NaN."""
    if value.dtype.primitive_bitwidth == 32:
        bits = tl.where(value != value, -1 if negative else 0x7FFFFFFF, value.to(tl.int32, bitcast=True))
    else:
        bits = tl.where(value != value, -1 if negative else 0x7FFFFFFFFFFFFFFF, value.to(tl.int64, bitcast=True))
    return bits.to(value.dtype, bitcast=True)


@triton.jit
def atomic_float_max(pointer: tl.tensor, unaligned: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Triton's atomic orders floats by their bits, so only a positive NaN wins.

    Reading first rescues a negative NaN that is already there, and spares the atomics that cannot win.
    `unaligned` holds the same addresses, which Triton does not know to be aligned.
    """
    seen = tl.load(pointer, mask)
    best = _signed_nans(maximum(value, seen), False)
    tl.atomic_max(unaligned, best, best != seen if mask is None else mask & (best != seen), sem="relaxed")


@triton.jit
def atomic_float_min(pointer: tl.tensor, unaligned: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    seen = tl.load(pointer, mask)
    best = _signed_nans(minimum(value, seen), True)
    tl.atomic_min(unaligned, best, best != seen if mask is None else mask & (best != seen), sem="relaxed")


@triton.jit
def find_runs(key: tl.tensor, lane: tl.tensor, dim: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Which lanes start a run of equal keys along a dimension, and which end one. `lane` counts along it."""
    key, lane = tl.broadcast(key, lane)
    before = tl.gather(key, tl.maximum(lane - 1, 0), dim)
    after = tl.gather(key, tl.minimum(lane + 1, key.shape[dim] - 1), dim)
    return (key != before).to(tl.int32), (key != after) | (lane == key.shape[dim] - 1)


@triton.jit
def run_sum(a: tl.tensor, a_starts: tl.tensor, b: tl.tensor, b_starts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(b_starts != 0, b, a + b), a_starts | b_starts


@triton.jit
def run_max(a: tl.tensor, a_starts: tl.tensor, b: tl.tensor, b_starts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(b_starts != 0, b, maximum(a, b)), a_starts | b_starts


@triton.jit
def run_min(a: tl.tensor, a_starts: tl.tensor, b: tl.tensor, b_starts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(b_starts != 0, b, minimum(a, b)), a_starts | b_starts


@triton.jit
def _mixed(a: tl.tensor, b: tl.tensor, turns: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Four rounds; each byte of `turns` is a rotation."""
    for shift in tl.static_range(0, 32, 8):
        a += b
        b = a ^ (b << (turns >> shift & 31) | b >> 32 - (turns >> shift & 31))
    return a, b


@triton.jit
def random_bits(key0: tl.tensor, key1: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Threefry-2x32, as in `ir.primitives`."""
    first, second = key0.to(tl.uint32), key1.to(tl.uint32)
    third = first ^ second ^ 0x1BD11BDA
    a, b = row.to(tl.uint32) + first, column.to(tl.uint32) + second
    for block in tl.static_range(1, 6):
        a, b = _mixed(a, b, 0x061A0F0D if block % 2 else 0x18101D11)
        first, second, third = second, third, first
        a, b = a + first, b + second + block
    return a.to(tl.int32)
