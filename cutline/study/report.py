"""A study as one HTML page, which needs no other file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape

from cutline.study.plot import Panel, picture
from cutline.study.result import Study, Table, as_html, image_html
from cutline.study.rows import COLUMNS
from cutline.study.setup import Setup

_UNFOLDED_ROWS = 40  # a longer table is shown only under "Every cut"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2330; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1, p, dd, figcaption, summary { overflow-wrap: anywhere; }
#verdict p, #warnings p { background: #f1f3f6; border-left: 4px solid #e69f00; padding: .6rem 1rem; }
#warnings p { background: #fdf0e8; border-color: #d55e00; }
.grid { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fit, minmax(min(21rem, 100%), 1fr)); }
#strip { grid-template-columns: repeat(auto-fill, minmax(9.5rem, 1fr)); font-size: .85rem; }
img { width: 100%; max-width: 40rem; display: block; }
figure { margin: 0; border-top: 5px solid #d55e00; } figure.allowed { border-color: #009e73; }
figure div { aspect-ratio: 1; background: #f1f3f6; display: grid; place-items: center; text-align: center; }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1rem 0; font-size: .85rem; }
caption { text-align: left; font-weight: bold; white-space: nowrap; }
th, td { padding: .15rem .45rem; border-bottom: 1px solid #e6e9ee; font-variant-numeric: tabular-nums; }
td { white-space: nowrap; }
dt { font-weight: bold; } dd { margin: 0 0 .4rem; } #key dl { columns: 20rem; } #key div { break-inside: avoid; }
@media (max-width: 60rem) {
  caption::after { content: "Scroll sideways for the stages \\2192"; display: block; font-weight: normal; }
  td:nth-child(-n+2) { white-space: normal; } td:first-child { overflow-wrap: anywhere; min-width: 6.5rem; }
}
"""
_TERMS = {
    "measured": "Timed in whole calls through a proxy that paces and delays both directions. It drops nothing and has no "
    "slow start, so a real link is somewhat slower.",
    "scaled": "Measured, and then adjusted for another machine: each stage whose heading has \u00d7 or \u00f7, and the "
    "figures that follow from it. The row's other stages are as measured. One factor is only a rough model of a machine.",
    "predicted, est.": "Worked out from a profile of each end, and not run. Beside bars that were run, such bars are pale.",
    "input, output": "The cut input runs all on the server, and the cut output all on the device.",
    "auto": "The adaptive client, which changes its plan as it goes.",
    "raw, zstd, pixels, source": "Lossless codecs: a tensor's bytes, those compressed, an 8-bit image, and a photo's file.",
    "float16, q8 to q2, jpeg75 to jpeg100, fitted1 to fitted4": "Lossy codecs: half precision, so many bits a value (q6 has "
    "six), JPEG of that quality, and a codec that was fitted to the model, from its finest rate to its coarsest.",
    "int8, int7, bfloat16, float16, tf32": "Beside device, server or both, the lower precision of that end.",
    "draft": "A lossy or low-precision pass. Calls whose best two scores are close are redone by a surer pass.",
}


def _terms(meanings: Mapping[str, str]) -> str:
    entries = (
        f"<div><dt>{escape(term)}</dt><dd>{escape(text)}</dd></div>" for term, text in meanings.items()
    )
    return f"<dl>{''.join(entries)}</dl>"


def report_page(
    study: Study, model: str, question: str, setup: Setup, panels: Sequence[Panel], every_cut: Sequence[Table]
) -> str:
    """Returns the page. The first of the `panels` is the map."""
    title = escape(f"Where to cut {model}")
    best_plans, *links = (image_html(picture([panel], "svg"), "svg+xml", panel.title) for panel in panels)
    tables = [one for one in study.details if isinstance(one, Table) and len(one.lines) <= _UNFOLDED_ROWS]
    folded = (
        f"<details><summary>{escape(one.title or '')}: {len(one.lines):,} rows</summary>{one.as_html()}</details>"
        for one in every_cut
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{_STYLE}</style>
<h1>{title}</h1>
{as_html([question])}
<section id="verdict">{as_html(study.summary)}</section>
<section id="warnings">{"<h2>Warnings</h2>" * bool(setup.warnings)}{as_html(setup.warnings)}</section>
<h2>Other links and devices</h2>
{best_plans}
<h2>The cuts on each link</h2>
<div class="grid">{"".join(links)}</div>
{as_html([*tables, " ".join(setup.notes)])}
<h2>Every cut</h2>
{"".join(folded)}
<h2>What each cut gives away</h2>
{setup.strip()}
<h2>Hardware and method</h2>
{_terms(setup.facts)}
<section id="key"><h2>Key</h2>
{_terms(_TERMS | {f"Column: {heading}": column.meaning for heading, column in COLUMNS.items()})}</section>
</html>
"""
