"""`meshpass passes`."""

from typing import Any

import click

from meshpass.errors import MeshpassError

from .shared import format_option, print_json, say


@click.command(short_help="List the passes, or explain one.")
@click.argument("name", required=False)
@format_option()
def passes(name: str | None, output_format: str) -> None:
    """List the passes, in an order that always works, or explain the pass NAME and its options."""
    from meshpass.registry import pass_names

    entries = []
    for each in [name] if name else pass_names():
        try:
            entries.append(_described(each))
        except MeshpassError as error:
            if name:
                raise
            say("note", str(error))
    if output_format == "json":
        print_json({"passes": entries})
        return
    page = click.HelpFormatter()
    if name:
        (entry,) = entries
        page.write_text(f"{entry['name']}: {entry['help']}")
        rows = [(_term(option), f"{option['help']}. Takes {option['takes']}.") for option in entry["options"]]
        if rows:
            with page.section("Options"):
                page.write_dl(rows)
    else:
        page.write_dl([(entry["name"], entry["help"].partition("\n\n")[0]) for entry in entries])
    click.echo(page.getvalue(), nl=False)


def _described(name: str) -> dict[str, Any]:
    import dataclasses
    import inspect

    from meshpass.passes.options import describe, options_of
    from meshpass.registry import pass_class

    cls = pass_class(name)
    options = [
        {
            "name": option.name,
            "default": None if option.default is dataclasses.MISSING else option.default,
            "takes": describe(option.type),
            "help": option.help + (f" (also {option.alias})" if option.alias else ""),
        }
        for option in options_of(cls)
    ]
    return {"name": cls.name, "help": inspect.cleandoc(cls.__doc__ or ""), "options": options}


def _term(option: dict[str, Any]) -> str:
    from meshpass.passes.options import format_value

    name, default = option["name"], option["default"]
    return str(name) if default in (None, ()) else f"{name}={format_value(default)}"
