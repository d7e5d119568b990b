"""Text files as people's editors and shells save them."""

import codecs

from reflight_otel.schemas.errors import ReflightError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark it starts with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, -16 or -32, without a byte order mark, and with every line ending as `\\n`.

    A legacy code page is refused, not guessed at. `name` is what the error calls the file.
    """
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _unix_lines(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise ReflightError(
            f"{name} is not {encoding.upper()} text: line {line} has the byte "
            f"0x{data[error.start]:02x}. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise ReflightError(f"{name} is not a text file: it holds NUL bytes. Save it as UTF-8.")
    return _unix_lines(text.lstrip("\ufeff").removesuffix("\x1a"))


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, an ASCII first character shows the width and the byte order.
    zeros = tuple(byte == 0 for byte in data[:4])
    if zeros == (True, True, True, False):
        return "utf-32-be"
    if zeros == (False, True, True, True):
        return "utf-32-le"
    if zeros[:2] == (True, False):
        return "utf-16-be"
    return "utf-16-le" if zeros[:2] == (False, True) else "utf-8"


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
