"""Parse lists and tables of classes, as people type them and spreadsheets save them. Errors are `ValueError`."""

import csv
import re

from segcrf.config import parse_color
from segcrf.io.masks import MaskValue

type ClassEntry = tuple[str, list[MaskValue]]
"""A class's name, and its mask values if the file gives any."""

# Column titles in order of preference, in lowercase and with spaces for underscores.
_NAME_TITLES = ("name", "class name", "classname", "label name", "category name", "names", "class", "label", "category")
_VALUE_TITLES = (
    *("pixel value", "value", "pixel", "gray value", "grey value"),
    *("id", "class id", "label id", "category id", "index", "idx", "code", "number", "no", "class", "label"),
)
_COLOR_TITLES = ("color", "colour", "rgb", "hex")
_CHANNEL_TITLES = (("r", "g", "b"), ("red", "green", "blue"))
_TITLE = re.compile(
    r"(class|label|category)?[ _]?names?|class|label|category|.*\b(classes|labels|categories)|.*:", re.I
)

_INTEGER = r"-?[0-9]{1,9}"
_COLOR = r"#[0-9a-fA-F]{6}|[(\[]?[0-9]{1,3}(?:[,; \t]{1,3}[0-9]{1,3}){2}[)\]]?"
_SEPARATOR = r"(?: ?(?:[:,;=|\t]|->|=>) ?| [-–—] )"
_LINE_FORMS = [
    re.compile(rf"(?P<value>{_COLOR})(?:{_SEPARATOR}| )(?P<name>.+)"),
    re.compile(rf"[(\[]?(?P<value>{_INTEGER})(?:[.)\]]?(?:{_SEPARATOR}| )|[.)\]](?![0-9]))(?P<name>.+)"),
    re.compile(rf"(?P<name>.+?)(?:{_SEPARATOR}| )(?P<value>{_COLOR})"),
    re.compile(rf"(?P<name>.+?){_SEPARATOR}(?P<value>{_INTEGER})"),
]
_TRAILING_NUMBER = re.compile(rf"(?P<name>.+) (?P<value>{_INTEGER})")
_QUOTED_CELL = re.compile(r'(?<![^,;\t ])"((?:[^"]|"")+)"(?=$|[,;\t ])')
_COMMENT = re.compile(r"^#(?![0-9a-fA-F]{6}\b|[0-9]).*|\s# .*")


def parse_class_table(lines: list[str]) -> list[ClassEntry] | None:
    """Parse the rows below a header that names a column of names and one of values or colors, if there is one."""
    for delimiter in ",;\t| ":
        reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
        for header in reader:
            titles = [" ".join(cell.casefold().replace("_", " ").split()).strip("#.: ") for cell in header]
            if not (columns := _find_columns(titles)):
                continue
            if delimiter == " " and len(header) == 2:
                return None  # names may contain spaces, so `parse_class_list` reads these lines
            entries = []
            for row in reader:
                if any(cell.strip() for cell in row) and not (row[0].startswith("# ") or row == header):
                    entries.append(_parse_row([cell.strip() for cell in row], titles, columns, reader.line_num))
            return entries
    return None


def _find_columns(titles: list[str]) -> list[int] | None:
    """Return the index of the name column, followed by that of the value or color column, or the three channels'."""
    name_title = next((title for title in _NAME_TITLES if title in titles), None)
    if name_title is None:
        return None
    value_titles = [(title,) for title in _VALUE_TITLES if title != name_title]
    color_titles = [*_CHANNEL_TITLES, *((title,) for title in _COLOR_TITLES)]
    columns = [titles.index(name_title)]
    for alternatives in (value_titles, color_titles):
        if group := next((group for group in alternatives if set(group) <= set(titles)), None):
            columns += [titles.index(title) for title in group]
    return columns if len(columns) > 1 else None


def _parse_row(row: list[str], titles: list[str], columns: list[int], line_number: int) -> ClassEntry:
    if len(row) <= max(columns) or any(row[len(titles) :]) or not row[columns[0]]:
        raise ValueError(f"line {line_number}, {row}, does not have one cell for each column")
    name = row[columns[0]]
    if name.casefold() == "total":
        raise ValueError(f"line {line_number}, {row}, looks like a sum. Remove it, or rename the class")
    integer = None
    color = None
    channels = []
    for column in columns[1:]:
        title = titles[column]
        if title in _COLOR_TITLES:
            color = _parse_value(row[column]).color if re.fullmatch(_COLOR, row[column]) else None
        elif not (match := re.fullmatch(rf"({_INTEGER})([.,]0*)?", row[column])):
            raise ValueError(f"line {line_number}, {row}, needs an integer for {title!r}")
        elif title in _VALUE_TITLES:
            integer = int(match[1])
        else:
            channels.append(match[1])
    if channels:
        color = parse_color(",".join(channels))
    if integer is None and color is None:
        raise ValueError(f'line {line_number}, {row}, needs a color as "#RRGGBB" or "R,G,B"')
    return name, [MaskValue(integer, color)]


def parse_class_list(lines: list[str]) -> list[ClassEntry]:
    """Parse a name on each line, or each name before or after its value. Comments and a heading are skipped."""
    texts = {number: text for number, line in enumerate(lines, 1) if (text := _clean_line(line))}
    for number, text in list(texts.items())[:3]:
        if _is_heading(text, is_first_line=number == min(texts)):
            texts = {later: text for later, text in texts.items() if later > number}
    if len(texts) == 1:
        (text,) = texts.values()
        return [(_strip_quotes(name), []) for name in re.split("[,;\t]", text) if name.strip()]

    matches: dict[int, re.Match[str]] = {}
    for form in _LINE_FORMS:
        form_matches = {number: match for number, text in texts.items() if (match := form.fullmatch(text))}
        matches = max(matches, form_matches, key=len)
    if not matches:  # "rust 1" has a value, but "grade 1" and "grade 2" are names
        matches = {number: match for number, text in texts.items() if (match := _TRAILING_NUMBER.fullmatch(text))}
        if len({match["name"] for match in matches.values()}) < len(texts):
            matches = {}
    if len(matches) == len(texts):
        return [(_strip_quotes(match["name"]), [_parse_value(match["value"])]) for match in matches.values()]
    if 2 * len(matches) >= len(texts):
        number = min(texts.keys() - matches.keys())
        raise ValueError(
            f"line {number}, {texts[number]!r}, has no value, but other lines do. Give every class its value, as in "
            "'0 background', or start the line with '# ' if it is no class"
        )
    names = [_strip_quotes(re.sub(r"^[-*•] ", "", text)) for text in texts.values()]
    return [(name, []) for name in names if name != "__ignore__"]  # in LabelMe's lists, its value is -1


def _clean_line(line: str) -> str:
    """Remove a comment, repeated spaces, and the empty cells and the quotes that spreadsheets add."""
    text = _COMMENT.sub("", line.strip()).strip(",;\t\x1a ")
    text = "\t".join(" ".join(cell.split()) for cell in text.split("\t") if cell.strip())
    return _QUOTED_CELL.sub(lambda match: match[1].replace('""', '"'), text)


def _is_heading(text: str, is_first_line: bool) -> bool:
    """Return whether a line is a header such as "id name", or a title, which can only be the first line."""
    if any(form.fullmatch(text) for form in _LINE_FORMS):
        return False
    words = re.split(r"[\s,;|_]+", text.casefold())
    title_words = {word for title in (*_NAME_TITLES, *_VALUE_TITLES, *_COLOR_TITLES) for word in title.split()}
    return (is_first_line and bool(_TITLE.fullmatch(text))) or (len(words) > 1 and set(words) <= title_words)


def _strip_quotes(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] and text[0] == "'" else text


def _parse_value(text: str) -> MaskValue:
    """Parse text that matches `_INTEGER` or `_COLOR`."""
    if re.fullmatch(_INTEGER, text):
        return MaskValue(int(text))
    return MaskValue(color=parse_color(text if text.startswith("#") else ",".join(re.findall("[0-9]+", text))))
