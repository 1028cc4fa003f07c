from meshpass import Edit, Job
from meshpass.ir import Mesh, Origin
from support.sketch import op, program


def job_of(*ops, startup=()):
    return Job(program(ops), program(startup))


def test_a_batch_lands_on_its_anchors_and_leaves_the_job_alone():
    # The twins are equal in every field, so only identity tells them apart.
    first, twin, last = op("relu", "a", "x"), op("relu", "a", "x"), op("exp", "b", "a")
    job = job_of(first, twin, last)
    edit = Edit(job, "mine")
    edit.main.after(twin, [op("abs", "a", "a")], "why")
    edit.main.before(twin, [op("sin", "a", "a"), op("cos", "a", "a")], "why")
    edit.main.append([op("tanh", "b", "b")], "why")
    edit.main.move(first, last, after=True)
    ops = edit.apply().main.ops
    assert [made.type for made in ops] == ["sin", "cos", "relu", "abs", "exp", "relu", "tanh"]
    assert (ops[2], ops[5]) == (twin, first)
    assert ops[0].origin == Origin("mine", "why")
    assert job.main.ops == (first, twin, last)


def test_a_changed_op_records_each_pass():
    job = job_of(op("relu", "a", "x"))
    for name in ("one", "two"):
        edit, (old,) = Edit(job, name), job.main.ops
        edit.main.change(old, old.with_attrs({"by": name}), "why")
        job = edit.apply()
    assert job.main.ops[0].changes == (Origin("one", "why"), Origin("two", "why"))


def test_removing_an_op_drops_only_the_temporaries_that_it_alone_used():
    kept, gone = op("relu", "a", "y"), op("mul", "b", "a", "w", "x")
    edit = Edit(job_of(kept, gone), "mine")
    edit.main.remove(gone, "why")
    assert set(edit.apply().main.vars) == {"a", "y", "w", "x"}


def test_fresh_names_avoid_both_programs_and_each_other():
    job = job_of(op("relu", "t", "x"), startup=[op("fill_constant", "t.1")])
    edit = Edit(job, "mine")
    assert [edit.main.temporary("t", job.main.vars["x"]).name for _ in range(2)] == ["t.2", "t.3"]


def test_ranks_count_row_major():
    mesh = Mesh(("dp", "mp"), (2, 3))
    assert mesh.group("dp").members(mesh.ranks) == [[0, 3], [1, 4], [2, 5]]
    assert mesh.group("mp").members(mesh.ranks) == [[0, 1, 2], [3, 4, 5]]
