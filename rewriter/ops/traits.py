"""What passes and analyses ask of an op, in place of its type."""

from enum import IntEnum, auto


class Trait(IntEnum):
    # How the op takes part in a run.
    INPUT = auto()  # hands in a batch from outside the program
    FEED = auto()  # an input that takes one column of the executor's feed list
    FETCH = auto()
    ORDERING = auto()  # makes later ops wait. It names outputs, but gives them no value
    RING_SETUP = auto()
    FUSES = auto()  # makes the tensors of Output views of one buffer, FusedOutput
    NO_CPU_KERNEL = auto()  # in some version of Paddle, so on a CPU its numpy kernel runs
    LEAVES_OUTPUTS_EMPTY = auto()  # those that its attributes and inputs do not ask for

    # Control flow.
    BRANCH = auto()  # runs its block at most once
    LOOP = auto()
    INLINE_BLOCK = auto()  # its block reads and writes the variables around it by their own names
    SELECTS = auto()  # reads only the one of its inputs whose branch ran
    DISPATCHES = auto()  # hands its input to the branch that runs. It is the gradient op of one that selects

    # What it computes.
    CONSTANT = auto()  # its result is given by its attributes
    ALLOCATES = auto()  # its result holds no values yet
    FILLS = auto()  # a constant of one value, whose shape is an attribute too
    REARRANGES = auto()  # each element of its result is an element of an input
    RESHAPES = auto()  # rearranges to the shape in an attribute or in tensors
    SPLICES = auto()  # takes tensors apart or puts them together, along a dimension
    JOINS = auto()  # its result holds each element of its inputs once
    CASTS = auto()
    LINEAR = auto()  # in all its inputs together, up to a constant
    SUMS_INPUTS = auto()  # adds any number of tensors
    SUMS_ELEMENTS = auto()
    AVERAGES = auto()
    SCALES = auto()  # multiplies by an attribute, and may add another
    ADDS = auto()  # X and Y, which broadcast
    MULTIPLIES = auto()
    DIVIDES = auto()
    CLAMPS = auto()  # its constants bound its result
    CLIPS_BY_NORM = auto()  # rescales by the norm of the whole tensor
    CROSS_ENTROPY = auto()  # of the softmax of Logits
    MEASURES = auto()  # gives the sizes of its input, or their product
    RESIZES = auto()  # interpolates to a size or by a scale

    # Precision.
    BOUNDED = auto()  # its result fits any half type, whatever its input
    COUNTS = auto()  # its result is an evenly spaced sequence, such as positions
    ADDS_HALF_TO_FLOAT = auto()  # has a kernel for a float32 X with a half Y
    QUANTIZES = auto()  # or observes, or undoes that. A deployment tool matches it with the ops beside it
    DEQUANTIZES = auto()  # its input holds sums of quantised values
    UNSCALES = auto()  # divides gradients by the loss scale, and looks for overflow
    MOVES_LOSS_SCALE = auto()
    STATISTICS_AS_GRADIENTS = auto()  # its gradient op writes statistics where gradients would stand

    # Random numbers.
    DRAWS_SEED = auto()
    TAKES_SEED = auto()  # draws for each element, from the seed in its slot Seed if it has one
    DROPS_INSIDE = auto()  # has a dropout of its own, whose mask its gradient op draws again. Without it, it is pure
