"""The declaration of each clause: all that the gate, the terminal and the page know of it. It needs no torch.

`conformance/clauses/` has a module of the same name for each, which judges it.
"""

from dataclasses import dataclass

from attn_conformance.cases.compat import StrEnum


class Group(StrEnum):
    """The headings over the matrix's columns."""

    EMPTY_ROWS = "Rows with no visible key"
    ACCURACY = "Accuracy on other rows"
    BEHAVIOUR = "Masks, dropout, caches, merging and safety"
    MEMORY = "Memory and streams"
    BITS = "Same bits"


@dataclass(frozen=True, kw_only=True)
class Declaration:
    promise: str  # one sentence, for a reader who does not know this suite
    failure: str  # for the title of a fault that has no diagnosis
    group: Group
    needs: tuple[str, ...] = ()  # what a kernel must offer to be judged on it: "lse", "backward" or both
    of_results: bool = True  # a failure means that the caller got wrong numbers
    of_one_feature: bool = False  # only the cases with one feature exercise it
    spot_check: bool = False  # it costs further calls, so a profile checks it on some of its cases
    is_property: bool = False  # it is measured on every kernel, and broken only by one that claims it
    claimed_by: str = ""  # the option of `@kernel` that claims a property; without one it cannot be claimed
    passes_by_luck: bool = False  # a broken kernel can pass it in one run, so a pass is no fix and no promise


class Clause(StrEnum):
    """In the order of the matrix's columns. The value is the name that users see and files hold."""

    declared: Declaration

    def __new__(cls, name: str, declared: Declaration | None = None) -> "Clause":
        clause = str.__new__(cls, name)
        clause._value_ = name
        assert declared, "the default is only for the type checker, which takes Clause(name) for a call of this"
        clause.declared = declared
        return clause

    # fmt: off
    EMPTY_OUTPUT = "empty-output", Declaration(
        promise="A query that can see no key has an output of exactly 0.",
        failure="the output of a query that sees no key is not 0",
        group=Group.EMPTY_ROWS,
    )
    EMPTY_LSE = "empty-lse", Declaration(
        promise="A query that can see no key has a log-sum-exp (LSE) of -inf, or the sink's logit if it has one.",
        failure="the LSE of a query that sees no key is not -inf",
        group=Group.EMPTY_ROWS,
        needs=("lse",),
    )
    EMPTY_GRAD = "empty-grad", Declaration(
        promise="Gradients are finite, and exactly 0 for a query that sees no key and a key that no query sees.",
        failure="the gradients are wrong where a query sees no key",
        group=Group.EMPTY_ROWS,
        needs=("backward",),
    )
    OUTPUT = "output", Declaration(
        promise="The output equals attention computed in float64, up to rounding.",
        failure="the output is wrong",
        group=Group.ACCURACY,
    )
    LSE = "lse", Declaration(
        promise="The log-sum-exp (LSE) equals that of the logits in float64, up to rounding.",
        failure="the LSE is wrong",
        group=Group.ACCURACY,
        needs=("lse",),
    )
    GRAD = "grad", Declaration(
        promise="dQ, dK and dV equal those of attention computed in float64, up to rounding.",
        failure="the gradients are wrong",
        group=Group.ACCURACY,
        needs=("backward",),
    )
    LSE_GRAD = "lse-grad", Declaration(
        promise="A gradient sent into the log-sum-exp (LSE) reaches Q and K, as ring attention needs.",
        failure="the gradient through the LSE is wrong",
        group=Group.ACCURACY,
        needs=("lse", "backward"),
    )
    LEARNED_GRAD = "learned-grad", Declaration(
        promise="The gradient of the bias or the sinks equals that in float64, up to rounding.",
        failure="the gradient of the bias or the sinks is wrong",
        group=Group.ACCURACY,
        needs=("backward",),
        of_one_feature=True,
    )
    MASK = "mask", Declaration(
        promise="Each query attends to exactly the keys that the arguments ask for.",
        failure="queries attend to the wrong keys",
        group=Group.BEHAVIOUR,
    )
    DROPOUT = "dropout", Declaration(
        promise="Dropout follows torch's generator, at the rate asked for, and its choices do not repeat.",
        failure="dropout keeps the wrong weights",
        group=Group.BEHAVIOUR,
        of_one_feature=True,
    )
    CACHE = "cache", Declaration(
        promise="After the call the cache holds the new keys and values, and nothing else in it has changed.",
        failure="the cache holds the wrong keys or values after the call",
        group=Group.BEHAVIOUR,
        of_one_feature=True,
    )
    MERGE = "merge", Declaration(
        promise="Attention over parts of the keys, merged by their log-sum-exp (LSE), equals one pass over all.",
        failure="results that are merged by their LSE are wrong",
        group=Group.BEHAVIOUR,
        needs=("lse",),
    )
    ISOLATION = "isolation", Declaration(
        promise="The call leaves its inputs unchanged, and a request's result depends on nothing else.",
        failure="a result depends on more than its own inputs",
        group=Group.BEHAVIOUR,
    )
    COMPLETES = "completes", Declaration(
        promise="The forward and backward calls return, with no crash, hang or exception.",
        failure="the call does not complete",
        group=Group.BEHAVIOUR,
        of_results=False,
    )
    BOUNDS = "bounds", Declaration(
        promise="The kernel reads and writes nothing before or past its inputs, its results and its scratch.",
        failure="the kernel touches memory outside its tensors",
        group=Group.MEMORY,
        of_results=False,
        spot_check=True,
    )
    STREAM = "stream", Declaration(
        promise="Called on a side stream, the kernel does its work on that stream.",
        failure="the kernel works on the wrong stream",
        group=Group.MEMORY,
        spot_check=True,
    )
    GRAPH = "graph", Declaration(
        promise="Captured in a CUDA graph and replayed with other values and lengths, the kernel is right.",
        failure="the result is wrong when replayed from a CUDA graph",
        group=Group.MEMORY,
        spot_check=True,
    )
    DETERMINISTIC = "deterministic", Declaration(
        promise="The same call gives the same bits, forward and backward.",
        failure="the same call gives different bits",
        group=Group.BITS,
        of_results=False,
        spot_check=True,
        is_property=True,
        claimed_by="deterministic",
        passes_by_luck=True,
    )
    BATCH_INVARIANT = "batch-invariant", Declaration(
        promise="A request's bits do not depend on the rest of the batch.",
        failure="a request's bits depend on the rest of its batch",
        group=Group.BITS,
        of_results=False,
        spot_check=True,
        is_property=True,
        claimed_by="batch_invariant",
    )
    DECODE_INVARIANT = "decode-invariant", Declaration(
        promise="A token's bits are the same in prefill and in decode.",
        failure="a token's bits differ between prefill and decode",
        group=Group.BITS,
        of_results=False,
        spot_check=True,
        is_property=True,
    )
    # fmt: on


PROPERTIES = tuple(clause for clause in Clause if clause.declared.is_property)
SPOT_CHECKS = tuple(clause for clause in Clause if clause.declared.spot_check)
