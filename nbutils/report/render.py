"""The templates' environment. Every value that a template is given is escaped."""

import html
import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from nbutils.report import brief, group_tables, opening, table
from nbutils.report.group_figure import every_group


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("nbutils.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["prose"] = _prose
    environment.globals |= {
        "table_css": Markup(table.CSS),
        "STARTER": opening.STARTER,
        "brief": brief.lines,
        "credit": opening.credit,
        "every_group": every_group,
        "group_tables": group_tables,
    }
    return environment.get_template(f"{template}.html.j2").render(**values)


def _prose(text: str) -> Markup:
    # Quotes need no escaping between tags, and left alone they let a search find the sentence.
    escaped = html.escape(table.one_line(text), quote=False)
    return Markup(re.sub(r"`(unlearn [\w -]+)`", r"<code>\1</code>", escaped))
