"""An HTML page that is built as a tree, so that text is always escaped as text."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: white;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #d5dae1; }
h3 { font-size: 1rem; }
.lead { font-size: 1.2rem; font-weight: 600; background: #eaf2fb; padding: 0.8rem 1rem; }
.table { overflow-x: auto; overflow-wrap: normal; }
table { border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: 0.25rem 0.9rem 0.25rem 0; border-bottom: 1px solid #e6e9ee; }
th { vertical-align: bottom; }
pre { background: #f4f5f7; padding: 0.6rem 0.8rem; white-space: pre-wrap; font-size: 0.8rem; }
img { width: 100%; }
summary { cursor: pointer; }
"""


class Page:
    def __init__(self, title: str) -> None:
        self._root = Element("html", lang="en")
        head = SubElement(self._root, "head")
        SubElement(head, "meta", charset="utf-8")
        SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
        SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY})
        SubElement(head, "title").text = title
        SubElement(head, "style").text = _STYLE
        self._body = SubElement(self._root, "body")
        self.heading(title, level=1)

    def heading(self, text: str, level: int = 2) -> None:
        SubElement(self._body, f"h{level}").text = text

    def paragraph(self, text: str) -> None:
        SubElement(self._body, "p").text = text

    def lead(self, text: str) -> None:
        SubElement(self._body, "p", {"class": "lead"}).text = text

    def bullets(self, texts: Iterable[str]) -> None:
        items = SubElement(self._body, "ul")
        for text in texts:
            SubElement(items, "li").text = text

    def code(self, text: str) -> None:
        SubElement(self._body, "pre").text = text

    def folded_code(self, summary: str, text: str) -> None:
        details = SubElement(self._body, "details")
        SubElement(details, "summary").text = summary
        SubElement(details, "pre").text = text

    def table(self, rows: Sequence[Mapping[str, str]]) -> None:
        """Each row has its cells by their headings."""
        table = SubElement(SubElement(self._body, "div", {"class": "table"}), "table")
        _add_row(table, "th", rows[0].keys())
        for row in rows:
            _add_row(table, "td", row.values())

    def picture(self, svg: bytes, description: str) -> None:
        source = "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
        SubElement(self._body, "img", src=source, alt=description)

    def as_bytes(self) -> bytes:
        return b"<!DOCTYPE html>\n" + tostring(self._root, encoding="utf-8", method="html")


def _add_row(table: Element, tag: str, texts: Iterable[str]) -> None:
    row = SubElement(table, "tr")
    for text in texts:
        SubElement(row, tag).text = text
