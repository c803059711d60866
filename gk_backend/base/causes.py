"""Why the compiler did a thing, or did not. Code names a cause; its words stand here alone, and nothing reads them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, unique

from gk_backend.base.advice import Advice


class Cause(Enum):
    """A member is a clause that can follow "because", and perhaps what the user could change."""

    def __init__(self, clause: str, advice: Advice | None = None) -> None:
        self.clause, self.advice = clause, advice


@dataclass(frozen=True)
class Reason:
    cause: Cause
    detail: str = ""  # fills the gap in a clause that has one

    def __str__(self) -> str:
        return self.cause.clause.format(self.detail)


@unique
class Library(Cause):
    """Why an op runs outside the generated kernels."""

    # The options
    NO_KERNELS = "opt_level is 0", Advice.DEFAULT_LEVEL
    ONLY_ELEMENTWISE = "opt_level 1 fuses only elementwise ops", Advice.DEFAULT_LEVEL
    DISABLED_OP = "it is listed in disable_ops", Advice.ENABLE_OP
    DISABLED_SCATTERS = "segment_atomic_add is listed in disable_passes", Advice.ENABLE_PASS
    FELL_BACK = "the graph could not be compiled"
    # The op
    MATRIX_PRODUCT = "matrix products are fastest in PyTorch's libraries"
    CONVOLUTION = "this convolution is fastest in PyTorch's libraries"
    ATTENTION = "PyTorch's attention kernel is already fused"
    OWN_ATTENTION = "attention is fused by itself, in graphkernel's own routine"
    FLEX_ATTENTION = "it is not fused, and so stores every score"
    SORT = "kernels do not sort or search"
    RANDOM = "kernels draw random numbers only for dropout"
    SUBGRAPH = "it runs a subgraph or a kernel of the program's own"
    FOREIGN = "it is not one of PyTorch's own ops", Advice.USE_TORCH
    CUSTOM = "it carries its own kernel"
    NO_FORMULA = "graphkernel has no formula for it"
    PYTHON_NUMBER = "it works on a Python number"
    # Its arguments
    SPECIAL_CASE = "{}"  # an expander says what its formula leaves out
    RUN_TIME_ARGUMENT = "{} is known only at run time"
    DATA_DEPENDENT = "its result is a size, or has one, that depends on data"
    UNKNOWN_SIZE = "the size of its result depends on data"
    POSITIONS = "it lists positions, whose number depends on data"
    BOOLEAN_MASK = "a boolean mask is one of several indices"
    PADDING = "a sparse gradient leaves out the ids that are padding, whose number depends on data"
    IRREGULAR_SIZE = "the size of its result is not integer arithmetic on other sizes"
    OPAQUE = "kernels do not compute on the dtype, layout or device of {}"
    SEVERAL_DEVICES = "its operands are on different devices"
    NARROW_BITS = "kernels widen narrow types as they load them, which changes their bits"
    MAY_BE_REFUSED = "eager may refuse its arguments"
    REFUSED_DTYPES = "eager refuses its dtypes"
    OVERLAPPING_VIEW = "it is a returned view of an input whose elements share memory"
    OPAQUE_WRITE = "it writes to an input that kernels cannot address"
    # What the compiler needs for itself
    DROPOUT_SEED = "it draws the seed for dropout"
    SAME_BITS = "backward repeats it and branches on the result, so both need the same bits"
    RUNNING_SUM = "it is a running sum, and {}"
    GROUPING = "a scatter needs its index grouped by row", Advice.CONSTANT_INDEX
    ROW_ENDS = "a scatter needs the ends of the rows in its sorted index"
    FEW_UPDATES = "the updates of one row of a large input must be found and combined"
    NOT_IN_PLACE = "an input's new value could not be written in place"


@unique
class Hazard(Cause):
    """Why a rewrite would be wrong or impossible, whatever it might gain."""

    # Moving a matrix product
    WRITE_BETWEEN = "the program may write to a tensor on the way", Advice.OUT_OF_PLACE
    STATE_BETWEEN = "grad mode or autocast changes on the way, or code runs there that the compiler does not see"
    GRADIENT_IS_SEEN = "a value that it would skip is returned or has a hook, so its gradient may be asked for"
    OTHER_RESULTS = "they reach different results, so one may get a gradient without the other"
    # Merging two kernels
    DEVICES = "they run on different devices"
    SCAN = "a running sum, or a spread of rows over their segments, takes a kernel of its own"
    HALF_WRITTEN = "a bad index in one would leave an input half written by the other"
    UNFINISHED_SCATTER = "a scatter's result is complete only after its last update"
    UNFILLED_BUFFER = "the buffer must be filled before the scatter updates it"
    READ_THROUGH_INDEX = "the second reads the first's result through an index, so all of it must be ready"
    READ_THROUGH_MEMORY = "the second reads the first's result from memory, through a view or a copy"
    DIFFERENT_WALKS = "they walk the tensor differently, so one thread would need the results of others"
    DIFFERENT_ORDERS = "they read it in different orders"
    UNSHARED_SEGMENTS = "the rows of the scatter could then not be shared among threads"
    STEPS_BETWEEN = "other steps must run between them"
    MERGE_DISABLED = "merge is listed in disable_passes", Advice.ENABLE_PASS
    OTHER_ROWS = "one does not work on each row of the other's tiles by itself"
    OTHER_PRECISION = "their products sum in different dtypes"
    OTHER_ELEMENTS = "the second does not work on each element of the product by itself"
    NOT_IN_REGISTERS = "a GPU can pass on only whole rows of a tile"
    # Writing over a buffer, which the clause calls "that"
    RETURNED = "that is returned too, or saved for backward"
    READ_LATER = "a later step still reads that"
    ESCAPED = "a library call may have kept a view of that"
    TAKEN = "another result already goes there"
    PART_OF_BUFFER = "that is part of a larger buffer"
    OTHER_VIEW = "the kernel also reads that through another view"
    KERNEL_MAY_RAISE = "the kernel may raise an error, which must leave that as it was"
    LATER_STEP_MAY_RAISE = "a later step may raise an error, which must leave that as it was"
    OTHER_ADDRESS = "the kernel reads that in another order than it writes"
    BROADCAST = "that is broadcast, so several threads read each element"
    OTHER_SWEEP = "the kernel reads that again in another loop"
    REPEATED_REDUCTION = "a reduction across the rows of that may be repeated after some are written"
    IN_TILES = "the kernel works in tiles, and a later stage may read that"
    # Replaying a CUDA graph
    VERIFIES = "verify compares on the host"
    MAY_WAIT = "{} may wait for the device, or do work on the host"
    NOT_ONE_GPU = "its tensors are not all on one GPU"
    NOT_A_TENSOR = "it takes or returns something that is neither a dense tensor nor a size"


@unique
class Drawback(Cause):
    """Why a rewrite that may be legal is not worth making."""

    NO_LESS_WORK = "the product is estimated to be no slower as it is"
    TOO_LARGE = "one kernel would have too many ops or operands"
    HOLDS_TOO_MUCH = "one thread or program would have to hold too many results of a reduction"
    WRITE_NOT_IN_PLACE = "an input could then not be written in place, since its old value would be broadcast"
    NEEDLESS_COPY = "one is a copy for a scatter, which is dropped if its source is dead by then"
    BASE_IS_READ = "the scatter could then not write into its base, which the other reads"
    FEEDS_A_PRODUCT = "one feeds a matrix product, whose kernel may have to wait for the other's scatter"
    LEAVES_TILES = "one could then not join a matrix product, on each tile of its rows"
    ACROSS_COLUMNS = "the second needs another layout, which a kernel of its own makes faster"
    WOULD_SPILL = "their tiles and running products would not fit in a GPU's registers"
    FAR_APART = "they run far apart, and moving one would keep buffers alive"
    LITTLE_SHARED = "they share too little to be worth holding both results at once"
    SLOWER = "one kernel is estimated to be slower, with less parallel work or strided reads"
    LIBRARY_IS_FASTER = "the library is estimated faster"
    CONVERSION = "converting the result would cost more"
    FORWARD_NOT_REPLAYED = "its forward is not replayed, so every saved tensor would have to be copied"


@unique
class Motive(Cause):
    """Why a rewrite was made, or a strategy chosen."""

    # Matrix products
    PART_GAINS = "a part of the concat can then be multiplied before it is gathered"
    FEWER_ROWS = "the table has fewer rows than are gathered from it"
    FEWER_SUMS = "the sums have fewer rows than their terms"
    ONE_READ = "one product reads the table once, and sums its gradient"
    CHEAPEST_ORDER = "its contracted axes are tiny, and this order is the cheapest"
    FEWER_TO_TURN = "the nodes have fewer rows to cut and turn than the edges"
    TINY_MATRICES = "its matrices are tiny, or vectors"
    MANY_ROWS = "many rows meet one small matrix"
    EPILOGUE_IN_CACHE = "what follows it can then be done while its result is in the cache"
    NO_REORDERING = "the library then need not reorder them at every layer"
    STAYS_IN_CACHE = "what they pass on then stays in the cache"
    # Checks and updates
    WRITE_FOLLOWS = "an error must stop a later write to an input"
    SOME_ROWS_READ = "only some rows are read"
    NO_ZEROS = "it can sum into the other operand instead of zeros"
    FEW_OF_MANY = "its updates are few"
    # A scatter's strategy
    NO_MEETING = "no two updates go to the same element"
    LAST_MUST_WIN = "indices may repeat, and the last update must win"
    SAME_VALUE = "updates that meet write the same value"
    CONSTANT_INDEX = "its index is constant, so the plan is made once"
    SORTED_INDEX = "its index is sorted by construction, so no sort is needed"
    CROWDED_WIDE_ROWS = "many wide updates meet in each row, so a sort costs less than their atomics"
    SHARED_SORT = "{} scatters share one sort of the index"
    SHARED_PLAN = "another scatter plans the same index"
    NO_ATOMIC_PRODUCT = "there is no atomic product"
    DETERMINISTIC = "the order of atomics varies, and deterministic mode is on"
    FEW_BINS = "atomics on so few bins would queue up"
    CROWDED_ROWS = "each row gets about {} updates"
    NO_PLAN = "atomics need no plan of the index"
    TOO_FEW_UPDATES = "there are too few updates to pay for a plan"
    MOSTLY_UNTOUCHED = "most rows get no update"
    INDEX_PER_ELEMENT = "each element has its own index, and threads can share out the other axes"
    LAST_AXIS_INDEXED = "the last axis is indexed, and threads can share out the others"
    WIDE_ROWS = "rows are wide, so each is best finished in registers"
    SMALL_RESULT = "the result is small beside the updates"
    COSTLY_PLAN = "a plan would cost more than the updates"
    FED_BY_TILES = "its updates come from a matrix product, tile by tile"
    ON_TRIAL = "it is being timed"
    ONE_ATOMIC = "that takes one atomic, and no load"
    # Kernels
    FEW_ROWS = "its rows are too few or not contiguous"
    STRIPS = "a long reduction is cut into strips that run in parallel, and the second combines them"
    MANY_PARTS = "it has too many parts for one kernel"
    PARTS_ARE_SEGMENTS = "its parts are sums over segments, which would be stored and then copied"
    MANY_READINGS = "it is read in {} different ways"
    FREES_OPERANDS = "its operands can then be freed before larger results are made"
    COSTLY_TO_REPEAT = "recomputing it would cost more than storing it"
    FASTER = "one kernel is estimated faster"
    # The program
    DIES_THERE = "the buffer dies there"
    SAVED_DIES_THERE = "the saved tensor dies there, unless the graph is retained"
    INDEPENDENT = "it is independent of the kernel before it"
    FASTER_LIBRARY = "it is large, and BLAS is slower on this processor"
    FASTER_ATTENTION = "PyTorch's attention is slower on this processor"
    SYMBOLIC_SIZES = "it needs {}"
    MODE_ASKS = "the mode asks for it"
    TIMED = "it won a timing"
    TIMED_EARLIER = "it won an earlier timing"
