"""Reading the text files that users write."""

import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from segcrf.runtime.errors import SegcrfError


def read_text(path: Path) -> str:
    """Return a UTF-8 file's text without a byte order mark, and with every line ending as a line feed."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SegcrfError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise SegcrfError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if "\0" in text:  # UTF-16 without a byte order mark
        raise SegcrfError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def read_lines(path: Path) -> list[str]:
    """Return the stripped lines, without blank lines and comments, which start with "# "."""
    lines = (line.strip() for line in read_text(path).splitlines())
    return [line for line in lines if line and not line.startswith("# ") and line != "#"]


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SegcrfError(f"{path} is not valid TOML: {error}.") from None


def normalize_class_name(text: str) -> str:
    """Collapse whitespace and compose accents, which macOS can store apart from their letters."""
    return unicodedata.normalize("NFC", " ".join(text.split()))
