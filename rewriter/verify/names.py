"""Which variable of the serial program a variable of the job stands for."""

from meshpass.ir import Program


class Names:
    """Passes name a copy of a variable by adding .suffix to it."""

    def __init__(self, *programs: Program) -> None:
        self.serial = {name for program in programs for name in program.declared()}

    def stem(self, name: str) -> str | None:
        while name and name not in self.serial:
            name = name.rpartition(".")[0]
        return name or None
