from collections.abc import Callable
from dataclasses import dataclass

import pytest

import meshpass
from support.sketch import op, program


@dataclass(frozen=True)
class Careless(meshpass.Pass):
    name = "careless"

    mistake: Callable

    def run(self, job):
        edit = meshpass.Edit(job, self.name)
        self.mistake(edit, *job.main.ops)
        return edit


def reads_the_undeclared(edit, first, second):
    edit.main.append([op("abs", "b", "ghost")], "")


def writes_the_undeclared(edit, first, second):
    edit.main.append([op("abs", "ghost", "b")], "")


def reads_too_early(edit, first, second):
    edit.main.move(second, first)


def reads_what_is_written_only_sometimes(edit, first, second):
    edit.main.place(first, predicates=("x",))


def forgets_startup(edit, first, second):
    state = edit.main.temporary("total", edit.main.vars["a"], persistable=True)
    edit.main.append([op("abs", "b", state.name)], "")


def breaks_startup(edit, first, second):
    edit.startup.append([op("fill_constant", "ghost")], "")


def job_reading(name):
    return meshpass.Job(program([op("relu", "a", name), op("exp", "b", "a")]), program([]))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (reads_the_undeclared, "abs .* ghost, which is not declared"),
        (writes_the_undeclared, "abs .* ghost, which is not declared"),
        (reads_too_early, "exp .* a, which nothing has written"),
        (reads_what_is_written_only_sometimes, "exp .* a, which nothing has written"),
        (forgets_startup, "total, which startup does not initialise"),
        (breaks_startup, "startup program: fill_constant"),
    ],
)
def test_a_broken_rewrite_is_blamed_on_its_pass(mistake, message):
    with pytest.raises(meshpass.MeshpassError, match=f"^careless: .*{message}"):
        meshpass.apply(job_reading("x"), [Careless(mistake)])


def test_a_flaw_that_the_file_came_with_is_not_blamed_on_the_pass():
    harmless = Careless(lambda edit, *_: edit.main.append([op("abs", "b", "b")], ""))
    assert len(meshpass.apply(job_reading("unmarked_feed"), [harmless]).main.ops) == 3
