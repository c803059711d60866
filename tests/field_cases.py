"""Small programs in the places where fusion compilers have gone wrong in public.

Each is written afresh for the mechanism that the linked report describes. Eager
PyTorch is the right answer. A builder returns ``(fn, [args, ...])``; call it
once per backend, since cloning loses the offsets and zero strides it relies on.
``exact`` cases need zero tolerance; eager rejects the inputs of ``raises`` cases.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

PT = "https://github.com/pytorch/pytorch/issues/"
PT_PR = "https://github.com/pytorch/pytorch/pull/"
HERE = "found on this compiler"
NAN, INF = float("nan"), float("inf")


@dataclass(frozen=True)
class Case:
    build: Callable[[], tuple[Callable, list[tuple]]]
    source: str
    exact: bool
    raises: bool


CASES: dict[str, Case] = {}


def case(source, *, exact=False, raises=False):
    def register(build):
        CASES[build.__name__] = Case(build, source, exact, raises)
        return build

    return register


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, so that a sum is the same in any order."""
    return torch.randint(-9, 10, shape).to(dtype)


# Scatter and segment reductions


@case(PT + "191571")
def pool_one_graph_then_read_back():
    """With one output row the index folds to 0; the read must still wait."""

    def fn(h, graph_of, seed):
        pooled = seed.index_add(0, graph_of, h * 3)
        return h - pooled[graph_of]

    return fn, [(whole(n, 5), torch.randint(g, (n,)), whole(g, 5)) for n, g in ((37, 1), (1500, 1), (41, 3))]


@case(PT + "178871")
def atomic_tail_lanes_add_nothing():
    """Lanes past the end load 0, but cos(0) + shift is not 0."""

    def fn(e_atom, shift, molecule):
        return e_atom.new_zeros(1).index_add(0, molecule, e_atom.cos() + shift)

    return fn, [(torch.randn(n), torch.tensor(2.5), torch.zeros(n, dtype=torch.long)) for n in (3, 19, 131)]


@case(PT + "174074", exact=True)
def repeated_rows_read_old_values():
    """Repeated rows all write the same value, computed from the old table."""

    def fn(table, rows):
        table[rows] = table[rows] * 3 - 1
        return table.sum(1)

    return fn, [(whole(6, 7), torch.tensor([4, 1, 4, 4, 1]))]


@case(PT + "183986", exact=True)
def scatter_into_expanded_base():
    """A stride-0 base must be given real rows before it is written."""

    def fn(row, where, update):
        base = (row * 2).expand(5, -1)
        return base.index_add(0, where, update), base.index_fill(0, where, -4.0)

    return fn, [(whole(1, 6), torch.tensor([3, 0, 3]), whole(3, 6))]


@case(PT_PR + "198199")
def bf16_hub_row_keeps_counting():
    """A bfloat16 accumulator stops at 256. Eager CPU scatter_add does not."""

    def fn(ones, dst):
        return ones.new_zeros(4, 32).scatter_add(0, dst[:, None].expand(-1, 32), ones)

    return fn, [(torch.ones(640, 32, dtype=torch.bfloat16), torch.full((640,), 2))]


@case("https://github.com/torch-spyre/torch-spyre/issues/4351")
def scatter_reduce_modes_with_empty_segments():
    """Collisions, untouched rows and all-negative data in every mode."""

    def fn(init, dst, msg):
        at = dst[:, None].expand_as(msg)
        return [
            init.scatter_reduce(0, at, msg, mode, include_self=keep)
            for mode in ("sum", "mean", "prod", "amax", "amin")
            for keep in (True, False)
        ]

    dst = torch.tensor([5, 0, 5, 2, 5, 0, 5])
    return fn, [(torch.rand(7, 3) + 4, dst, -torch.rand(7, 3) - 0.5)]


@case(PT_PR + "191861", exact=True)
def scatter_from_transposed_messages():
    """A tiled, threaded loop whose source and target disagree on layout."""

    def fn(feature_major, gate, dst):
        msg = feature_major.t() * gate
        return msg.new_zeros(23, msg.shape[1]).index_put((dst,), msg, accumulate=True)

    return fn, [(whole(35, 1100), whole(1100, 35), torch.randint(23, (1100,)))]


@case(PT + "97365", exact=True)
def computed_negative_indices_wrap():
    """Bracket indexing counts from the end, for reads and for writes."""

    def fn(ring, at):
        back = at - 4
        return ring[back], ring.index_put((back,), ring.new_ones(()), accumulate=True)

    return fn, [(whole(9, 2), torch.tensor([0, 3, 12, 4, -5, 3]))]


@case("https://github.com/pytorch/torchtitan/issues/2430", exact=True)
def int32_indices():
    """Narrow indices. The overflow itself needs over 2**31 elements: not here."""

    def fn(tokens, order):
        out = torch.zeros_like(tokens)
        out[order] = tokens + 1
        return out, tokens.index_select(0, order)

    return fn, [(whole(n, 12), torch.randperm(n).int()) for n in (10, 33)]


# Mutation, aliasing and buffer reuse


@case(PT + "198280", exact=True)
def antisymmetrise_in_place():
    """The write-back may not share a loop with a transposed read."""

    def fn(stress):
        stress.copy_(stress - 2 * stress.mT)
        return stress.sum((1, 2))

    return fn, [(whole(b, k, k),) for b, k in ((700, 3), (2, 67))]


@case(PT + "198094", exact=True)
def snapshot_survives_later_reset():
    """A functional update must not live in an input that is reset later."""

    def fn(state, column):
        snapshot = state.select_scatter(column, 1, 2)
        state.fill_(-1.0)
        return snapshot

    return fn, [(whole(5, 4), whole(5))]


@case(PT + "197893", exact=True)
def identity_results_own_their_storage():
    """Simplifying an identity must not alias an input or another result."""

    def fn(v):
        return v - 0, v**1, v.clone(), torch.cat([v]), v * 2, v * 2

    return fn, [(whole(3, 5),)]


@case(PT + "122457", exact=True)
def live_view_blocks_buffer_reuse():
    """The base's last direct use is not the end of its storage's life."""

    def fn(a, w):
        h = a @ w
        tail = h.t()[1:]
        deeper = (h.relu() + 1) @ w
        return deeper, tail * deeper.t()[:-1]

    return fn, [(whole(6, 4), whole(4, 4))]


@case(PT + "151156", exact=True)
def write_through_dtype_view():
    """A dtype view moves bits; it does not convert values."""

    def fn(weights):
        weights.view(torch.int16).bitwise_and_(0x7FF0)
        return weights.float()

    return fn, [(torch.randn(21).bfloat16(),)]


# Views, strides and shapes


@case(PT + "93562", exact=True)
def offset_and_misaligned_inputs():
    """One shape at several storage offsets, most not 16-byte aligned."""

    def fn(window):
        return window[1], window[:, 2:].sum(0), window * 2

    return fn, [(whole(80)[k : k + 64].view(4, 16),) for k in (0, 1, 7)]


@case(PT + "197431", exact=True)
def as_strided_sees_beyond_its_view():
    """as_strided addresses the base storage, so all of it has to exist."""

    def fn(signal):
        head = (signal * 5)[:3]
        return head.as_strided((6, 4), (2, 1)) + 1

    return fn, [(whole(14),)]


@case(PT + "130394", exact=True)
def result_strides_follow_eager():
    """Channels-last, permuted and gapped layouts reach the caller."""

    def fn(image, plain):
        gapped = plain.new_empty_strided((3, 5), (11, 2)).copy_(plain - 1)
        return image.abs() + 1, plain.t() * 2, gapped

    image = whole(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    return fn, [(image, whole(3, 5))]


@case(PT + "189895", exact=True)
def padding_around_a_reduction():
    """The fill must win when the padded value is already in a register."""

    def fn(keep):
        return F.pad(keep.sum(1), (2, 1), value=-7)

    return fn, [(torch.rand(b, n) < 0.4,) for b, n in ((1, 20000), (3, 50))]


@case(PT_PR + "102068", exact=True)
def size_arithmetic_floors():
    """Sizes divide as in Python, also when the numerator is negative."""

    def fn(x):
        n = x.shape[0]
        return x[: -(-n // 3)] + (n - 12) // 5, x * ((4 - n) % 6)

    return fn, [(whole(n),) for n in (5, 8, 11, 12, 26)]


@case(PT + "185535", exact=True)
def cat_skips_legacy_empty():
    """A shape-(0,) tensor may be joined with a tensor of any rank."""

    def fn(nothing, block):
        return torch.cat((nothing, block + 1, nothing, block), -3)

    return fn, [(torch.empty(0), whole(k, 2, 3)) for k in (2, 0)]


@case(PT + "95370", exact=True)
def graph_without_edges():
    """Zero and one edge, after the same function has seen larger graphs."""

    def fn(x, src, dst):
        msg = x[src]
        out = torch.zeros_like(x).index_add(0, dst, msg)
        return out, msg.sum(0), msg.argmax(1).view(-1, 1), (msg > 0).all()

    return fn, [(whole(5, 3), torch.randint(5, (e,)), torch.randint(5, (e,))) for e in (9, 4, 0, 1)]


@case(PT + "102546", exact=True)
def zero_dim_accepts_a_dim():
    """Dimension 0 or -1 is legal on a scalar tensor."""

    def fn(s):
        return s.amax(-1), s.sum(0, keepdim=True), s.cumsum(-1), s.softmax(0)

    return fn, [(torch.tensor(-1.5),)]


@case(PT + "194976")
def python_float_changes_between_calls():
    """A float used as a bound and as an operand must not go stale."""

    def fn(dist, cutoff):
        return dist.clamp(max=cutoff) / cutoff

    return fn, [(torch.rand(17) * 8, c) for c in (2.0, 3.5, 5.25, 2.0)]


# Integers and booleans


@case("https://github.com/triton-lang/triton/issues/619", exact=True)
def integer_division_signs():
    """C and Triton truncate; PyTorch's // and % floor."""

    def fn(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a // -4

    return fn, [(torch.arange(-11, 12)[:, None], torch.tensor([-5, -3, 2, 7]))]


@case(PT + "175966", exact=True)
def arange_values_need_64_bits():
    """A 32-bit loop counter is too narrow once it is used as a value."""

    def fn(ids):
        position = torch.arange(ids.shape[0], device=ids.device)
        return (position * 1_900_000_011 + ids) % 1_000_003, position << 33

    return fn, [(torch.randint(1000, (n,)),) for n in (13, 40)]


@case(PT + "197106", exact=True)
def boolean_arithmetic():
    """bool + bool is OR, a plain sum counts, and dtype= overrides both."""

    def fn(a, b, x):
        return (
            (a + b).int(),
            a.sum(1),
            x.sum(1, dtype=torch.bool),
            x.prod(1, dtype=torch.bool),
        )

    x = torch.tensor([[0.5, -0.5, 0.0], [0.0, 0.0, 0.0], [0.25, 2.0, -1.0]]).half()
    return fn, [(torch.rand(3, 300) < 0.95, torch.rand(3, 300) < 0.5, x)]


@case(PT + "189518", exact=True)
def constant_scan_keeps_requested_dtype():
    """Folding a scan over a constant must keep dtype= and promotion."""

    def fn(x):
        flags = torch.ones_like(x, dtype=torch.bool)
        return flags.cumsum(-1, dtype=torch.float64), flags.cumsum(0)

    return fn, [(whole(3, 6),)]


# Floating point


@case(PT + "118266", exact=True)
def nan_and_ties_in_extrema():
    """NaN wins, the first tie wins, and a row of -inf gives position 0."""

    def fn(x):
        return x.argmax(1), x.argmin(1), x.amax(1), *x.min(1)

    x = whole(5, 41)
    x[0, 39] = x[1, 6] = x[1, 22] = NAN
    x[2], x[3] = -INF, -3.0
    return fn, [(x,)]


@case(PT + "93784", exact=True)
def nan_passes_through_bounds():
    """Either operand's NaN survives; fmax alone drops it."""

    def fn(a, b):
        return a.minimum(b), b.maximum(a), a.clamp(-1, 1), a.relu(), a.fmax(b)

    values = torch.tensor([NAN, -INF, -2.0, 0.5, INF])
    return fn, [(values[:, None].clone(), values)]


@case(PT_PR + "186281", exact=True)
def real_number_algebra_is_unsound():
    """SymPy-style identities fail for inf, NaN and negative zero."""

    def fn(x):
        return x * 0, x - x, x / x, x == x, 1 / (x + 0.0)

    return fn, [(torch.tensor([INF, 4.0, -0.0, NAN, 0.0, -INF]),)]


@case(PT + "197895", exact=True)
def float_floor_division_at_cell_edges():
    """floor(a / b) picks the next cell when the quotient rounds up."""

    def fn(pos, cell):
        return pos // cell

    return fn, [(torch.arange(-30, 31) * 0.3, torch.full((61,), 0.3))]


@case(PT + "198057", exact=True)
def remainder_with_huge_quotient():
    """a - floor(a / b) * b is not the remainder. Fills vector and tail."""

    def fn(phase, box):
        return phase % box

    phase = torch.tensor([7e17, -3e12, 2.25, -9.5, 6e9]).repeat(7)
    return fn, [(phase, torch.tensor([7.0, 11.0, INF, 4.0, -13.0]).repeat(7))]


@case(PT + "122260")
def sharp_softmax_without_fma():
    """Fusing x * s - max into one FMA leaves a residue that exp blows up."""

    def fn(logits, beta):
        return (logits * beta).softmax(1)

    return fn, [(torch.randn(6, 19), torch.tensor(b)) for b in (3.3e5, 7.1e11)]


@case(PT + "101684", exact=True)
def float64_literals_keep_precision():
    """Triton reads a bare literal as float32."""

    def fn(x):
        return x * 0.7, x * 3e-60, x + 1e-11, x < 1e45

    return fn, [(torch.tensor([1.0, -3.0, 1e44, 1e46], dtype=torch.float64),)]


@case(PT + "197091", exact=True)
def promotion_across_kinds():
    """Scalars, 0-d tensors and full tensors promote differently."""

    def fn(count, half, wide):
        return count * half, half * wide, count * wide, count / 4, half.ldexp(count.float())

    wide = torch.tensor(0.5, dtype=torch.float64)
    return fn, [(torch.arange(6, dtype=torch.int32), whole(6, dtype=torch.half), wide)]


@case(PT + "179561", exact=True)
def explicit_downcast_is_kept():
    """A round trip the user wrote is arithmetic, not a no-op."""

    def fn(master):
        return master - master.bfloat16().float()

    return fn, [(torch.randn(37),)]


@case(PT + "183607", exact=True)
def half_intermediate_overflows():
    """Eager overflows between operators, which loss scaling relies on."""

    def fn(grad):
        return ((grad * 1024) / 1024).isinf()

    return fn, [(torch.tensor([1.0, 63.0, 70.0, -900.0]).half(),)]


# Inputs that eager rejects


@case(PT + "185885", raises=True)
def index_add_rejects_padding_marker():
    def fn(msg, dst):
        return msg.new_zeros(6, 2).index_add(0, dst, msg)

    return fn, [(whole(3, 2), torch.tensor([2, bad, 5])) for bad in (-2, 6)]


@case(PT + "151918", raises=True)
def embedding_rejects_negative_id():
    def fn(ids, table):
        return F.embedding(ids, table).sum(0)

    return fn, [(torch.tensor([1, -5]), whole(7, 3))]


@case(PT + "154420", raises=True)
def integer_remainder_by_zero():
    """On the CPU this must be an exception, not a SIGFPE."""

    def fn(key, buckets):
        return key % buckets

    return fn, [(torch.tensor([17, 4, 9]), torch.tensor([5, 0, 2]))]


# Range, layout and refusals


@case(PT + "197089")
def deviation_of_huge_and_tiny_rows():
    """The deviation fits in float32 though its square does not."""

    def fn(x, scale):
        return (x * scale).std(1) / scale

    return fn, [(torch.randn(3, 40), torch.tensor(s)) for s in (1e10, 1e19, 1e-22, 1e-30)]


@case(PT + "198201", exact=True)
def nearest_resize_that_keeps_one_axis():
    def fn(image):
        return F.interpolate(image, scale_factor=(1.2, 2.5), mode="nearest")

    return fn, [(whole(1, 2, 4, 6),)]


@case(PT + "174963", exact=True)
def strided_window_on_channels_last():
    def fn(x):
        return (x.flip(0) + 1).as_strided((4, 6), (5, 2)) * 2, x.roll(1, 0).as_strided((3, 7), (9, 1), 2) + 0

    return fn, [(whole(3, 4, 2, 3).contiguous(memory_format=torch.channels_last),)]


@case(PT + "174963")
def channels_last_strides_follow_eager():
    def fn(x):
        return F.logsigmoid(x), 2**x, x.roll(1, 2), F.channel_shuffle(x, 2), F.group_norm(x, 2)

    return fn, [(torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last),)]


@case(PT + "197089")
def standardised_nanosecond_timestamps():
    """No square overflows, but their sum does."""

    def fn(t):
        return (t / t.std())[:3], F.batch_norm(t[:, None], None, None, training=True).amax()

    return fn, [(torch.linspace(-1.5e17, 1.5e17, 100_000),)]


@case(HERE, exact=True)
def squeeze_of_a_single_hit():
    def fn(x, mask):
        return x[mask.nonzero().squeeze()].sum()

    return fn, [(whole(3), torch.tensor(mask)) for mask in ([True, True, False], [False, True, False])]


@case(HERE, raises=True)
def slice_scatter_rejects_a_longer_source():
    return (lambda x, band: x.slice_scatter(band, 0, 1, 4)), [(whole(8), whole(6))]


@case(HERE, raises=True)
def loss_rejects_swapped_arguments():
    return F.binary_cross_entropy_with_logits, [(torch.tensor([0, 1]), torch.tensor([0.3, -2.0]))]
