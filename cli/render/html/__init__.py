"""A report as one HTML file, which loads nothing. The page builds itself from JSON, so no text becomes markup."""

import base64
import hashlib
import json
from importlib.resources import files
from string import Template

from ..report import Report
from .changes import changes_data
from .summary import mesh_data, stages_data, summary_data

_SCRIPTS = "dom view search summary chart grid owners mesh stages row ops steps start"


def html(report: Report) -> str:
    data = {**summary_data(report), **changes_data(report), "mesh": mesh_data(report), "stages": stages_data(report)}
    style, script = _asset("report.css"), "\n".join(_asset(f"{name}.js") for name in _SCRIPTS.split())
    return Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; base-uri 'none'; form-action 'none'; "
        f"style-src {_digest(style)}; script-src {_digest(script)}",
        style=style,
        script=script,
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # only `<` can end a script element
    )


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
