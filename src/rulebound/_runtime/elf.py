"""Give a compiled object file other names and other data, so that its code is generated only once."""

import struct
from collections.abc import Mapping

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian.
_E_SHOFF, _E_SHNUM = 0x28, 0x3C  # Places in the file's header. `e_shstrndx` follows the second.
_SYMBOL_BYTES = 24
_SYMBOL_TABLE = 2  # A kind of section.
_SECTION = struct.Struct("<IIQQQQIIQQ")
_NAME, _KIND, _OFFSET, _SIZE, _LINK = 0, 1, 4, 5, 6  # Fields of a section's header.


def is_elf(content: bytes) -> bool:
    return content.startswith(_MAGIC)


def restamp(content: bytes, names: Mapping[str, str], section: str, data: bytes) -> bytes:
    """The object with its symbols renamed by `names`, and with `data` as the contents of a section."""
    file = bytearray(content)
    (table,) = struct.unpack_from("<Q", file, _E_SHOFF)
    count, titles = struct.unpack_from("<HH", file, _E_SHNUM)
    headers = [list(_SECTION.unpack_from(file, table + k * _SECTION.size)) for k in range(count)]

    def text(strings: int, position: int) -> str:
        start = headers[strings][_OFFSET] + position
        return content[start : content.index(0, start)].decode()

    def replace(index: int, new: bytes) -> None:
        file.extend(bytes(-len(file) % 8))
        header = headers[index].copy()
        header[_OFFSET], header[_SIZE] = len(file), len(new)
        _SECTION.pack_into(file, table + index * _SECTION.size, *header)
        file.extend(new)

    (symbols,) = (header for header in headers if header[_KIND] == _SYMBOL_TABLE)
    string_table = headers[symbols[_LINK]]
    strings = content[string_table[_OFFSET] :][: string_table[_SIZE]]
    for place in range(symbols[_OFFSET], symbols[_OFFSET] + symbols[_SIZE], _SYMBOL_BYTES):
        if (name := text(symbols[_LINK], *struct.unpack_from("<I", file, place))) in names:
            struct.pack_into("<I", file, place, len(strings))
            strings += names[name].encode() + b"\0"
    replace(symbols[_LINK], strings)
    replace([text(titles, header[_NAME]) for header in headers].index(section), data)
    return bytes(file)
