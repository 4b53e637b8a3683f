"""Read a text file however it was saved."""

import codecs
import gzip
import io
import unicodedata
import zlib
from pathlib import Path

from .errors import UsageError
from .limits import require_memory
from .printing import note as note

LARGEST = 4 << 30
# UTF-32 comes first, because one of its marks begins with one of UTF-16's.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def require_room(path: Path, size: int) -> None:
    if size > LARGEST:
        raise UsageError(f"{path} holds more than the limit of {LARGEST >> 30} GiB of text. Give a part of it.")
    require_memory(3 * size, f"reading {path}", "Give a part of it.")


def read_bytes(path: Path) -> bytes:
    try:
        require_room(path, path.stat().st_size)
        if not (raw := path.read_bytes()).startswith(b"\x1f\x8b"):
            return raw
        with gzip.open(io.BytesIO(raw)) as file:  # Measured first: gzip can hold a thousand times its size.
            while file.read(1 << 20):
                require_room(path, file.tell())
        return gzip.decompress(raw)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is a truncated or damaged gzip file. Copy it again.") from error
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Give the path of a text file.") from error


def read_text(path: Path, encoding: str | None, or_windows: bool = False) -> str:
    """The text, with plain line feeds and composed accents. A byte-order mark outranks `encoding`.

    With `or_windows`, a file that has no trace of UTF-8 is read as Windows-1252, as Excel saves it.
    """
    raw = read_bytes(path)
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-")):
        raise UsageError(f"{path} is an archive or an office document. Export it as text or CSV.")
    encoding = next((name for mark, name in MARKS.items() if raw.startswith(mark)), encoding)
    try:
        text = raw.decode(encoding or "utf-8")
    except LookupError as error:
        raise UsageError(f"--encoding {encoding} is unknown. Try utf-8, utf-16-le or cp1252.") from error
    except UnicodeDecodeError as error:
        text = raw.decode("cp1252", errors="replace")
        if encoding or not or_windows or "\ufffd" in text or not raw.decode(errors="ignore").isascii():
            line = raw[: error.start].count(b"\n") + 1
            raise UsageError(
                f"{path} is not valid {encoding or 'UTF-8'} at byte {error.start} (line {line}). "
                "Name its encoding with --encoding, such as --encoding cp1252."
            ) from error
        note(f"{path} is not UTF-8, so it is read as Windows-1252. If that is wrong, give --encoding.")
    if "\0" in text:
        raise UsageError(
            f"{path} has a zero byte at position {text.index(chr(0))}, so it is not text, or is UTF-16 "
            "without a byte-order mark. Name its encoding, such as --encoding utf-16-le."
        )
    # Joined files have marks in the middle, and some DOS programs end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)
