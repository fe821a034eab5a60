"""A library's report as one HTML page, which has no scripts and fetches nothing."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jinja2

from doccc.report.appendix import read_appendix
from doccc.report.remarks import place_of
from doccc.report.text import node_list, printable, quantity
from doccc.runtime.metadata import Metadata
from doccc.runtime.shapes import spell_shape


def render_page(metadata: Metadata, profile: Mapping[str, Any] | None = None) -> str:
    """`profile` is what `doccc.profile.plots.page_parts` gives."""
    report, appendix = metadata.report(), read_appendix(metadata)
    remarks, users = defaultdict(list), defaultdict(list)
    for remark in report["remarks"]:
        remarks[remark["region"]].append(remark)
    for region, listing in zip(report["regions"], appendix.regions, strict=True):
        for position in listing.kernels:
            users[position].append(region["id"])

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("doccc.report"),
        autoescape=True,  # this is what keeps a model's names text
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        quantity=quantity, printable=printable, place=place_of, shape=spell_shape, node_list=node_list
    )
    return environment.get_template("page.html").render(
        name=metadata.path.name,
        signature=metadata.signature,
        report=report,
        appendix=appendix,
        remarks=remarks,
        users=users,
        profile=profile,
    )
