"""What each variable stands for. Paddle says it in names, which are read here, once, when a program is loaded."""

from .attrs import GRADIENT_OF, PASS, STANDS_FOR
from .program import Program, once_per_program
from .variable import NO_IDENTITY, Identity

_GRADIENT = "@GRAD"


def identify(program: Program) -> Program:
    """Gives the variables of a program that was just decoded their identities."""
    serial = {var.name for var in program.all_vars() if PASS not in var.attrs}
    for var in [var for var in program.all_vars() if var.identity is NO_IDENTITY]:  # others come from an earlier rank
        value, is_gradient, rest = var.name.partition(_GRADIENT)
        named = value if is_gradient else None
        if PASS not in var.attrs:
            var.identity = Identity(var.name, named, bool(is_gradient) and not rest)
        elif STANDS_FOR in var.attrs:
            var.identity = Identity(var.attr(STANDS_FOR) or None, var.attr(GRADIENT_OF))
        else:
            var.identity = Identity(_without_suffixes(var.name, serial), named)
    return program


def _without_suffixes(name: str, serial: set[str]) -> str | None:
    """The first release wrote no identities. It named a copy of a variable by adding .suffix to it."""
    while name and name not in serial:
        name = name.rpartition(".")[0]
    return name or None


@once_per_program
def gradients_in(program: Program) -> dict[str, str]:
    """For each gradient, or summand or copy of one, the value whose gradient it is."""
    return {var.name: value for var in program.all_vars() if (value := var.identity.gradient_of) is not None}


@once_per_program
def final_gradients(program: Program) -> dict[str, str]:
    """For each value of the serial program that has one, the variable that holds its whole gradient."""
    final = [var.identity for var in program.all_vars() if var.identity.is_final_gradient]
    return {each.gradient_of or "": each.stands_for or "" for each in final}
