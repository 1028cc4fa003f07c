"""Change the files of a written job, as a faulty pass would have written them."""

import json
import shutil

from support import descs


class Tampered:
    """A copy of a job folder. Edits pick ops by type, and apply to every rank unless `ranks` says otherwise."""

    def __init__(self, job, folder):
        self.folder = shutil.copytree(job, folder)
        self.programs = {path: descs.load(path) for path in sorted(self.folder.rglob("*.pdmodel"))}
        manifest = self.folder / "meshpass.json"
        self.manifest = json.loads(manifest.read_text()) if manifest.exists() else None

    def save(self):
        for path, program in self.programs.items():
            path.write_bytes(program.SerializeToString())
        if self.manifest is not None:
            (self.folder / "meshpass.json").write_text(json.dumps(self.manifest))
        return self.folder

    def each(self, ranks=None, program="main"):
        for path, found in self.programs.items():
            if path.stem == program and (ranks is None or int(path.parent.name.removeprefix("rank")) in ranks):
                yield found

    def find(self, op_type, where=lambda op: True, *, which=0, **scope):
        """(block, position) in each program of the `which`-th op that fits, or of all with `which=None`. Last first."""
        found = []
        for program in self.each(**scope):
            fitting = [
                (block, at)
                for block in program.blocks
                for at, op in enumerate(block.ops)
                if op.type == op_type and where(op)
            ]
            found += fitting if which is None or not fitting else [fitting[which]]
        assert found, f"there is no such {op_type} to tamper with"
        return found[::-1]

    def ops(self, *picks, **scope):
        return [block.ops[at] for block, at in self.find(*picks, **scope)]

    def drop(self, *picks, **scope):
        for block, at in self.find(*picks, **scope):
            del block.ops[at]

    def double(self, *picks, **scope):
        for block, at in self.find(*picks, **scope):
            block.ops.insert(at, block.ops[at])

    def move(self, *picks, by, **scope):
        for block, at in self.find(*picks, **scope):
            block.ops.insert(at + by, block.ops.pop(at))

    def set(self, *picks, attributes, **scope):
        """An attribute's value may be a function of its old one."""
        for op in self.ops(*picks, **scope):
            for name, value in attributes.items():
                descs.set_attribute(op, name, value(descs.attribute(op, name)) if callable(value) else value)

    def rewire(self, *picks, slots, **scope):
        """Each slot's function maps its variables to others."""
        for op in self.ops(*picks, **scope):
            for slot in (slot for slot in [*op.inputs, *op.outputs] if slot.parameter in slots):
                slot.arguments[:] = slots[slot.parameter](list(slot.arguments))

    def bypass(self, *picks, **scope):
        """Turn a collective into a copy."""
        for op in self.ops(*picks, **scope):
            op.type, op.inputs[0].parameter, op.outputs[0].parameter = "assign", "X", "Out"

    def variables(self, name, **scope):
        found = [v for program in self.each(**scope) for block in program.blocks for v in block.vars if v.name == name]
        assert found, f"there is no {name} to tamper with"
        return found


def by(pass_name):
    return lambda op: descs.attribute(op, "meshpass.pass") == pass_name


def writing(part):
    return lambda op: any(part in name for names in descs.outputs(op).values() for name in names)


def having(name, value):
    return lambda op: descs.attribute(op, name) == value
