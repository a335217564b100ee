"""Link LLVM's AMDGPU object file into a shared object that HIP loads, as `ld.lld -shared` would.

The result has three segments: the headers, the note, the symbols and the kernel's descriptor; the
code; and the dynamic table. No relocation is left for the loader.
"""

import struct
from dataclasses import astuple, dataclass, replace

HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SEGMENT = struct.Struct("<IIQQQQQQ")
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QIIq")

PAGE, SHARED_OBJECT = 0x1000, 3
PROGBITS, SYMTAB, STRTAB, RELA, HASH, DYNAMIC, NOTE, DYNSYM = 1, 2, 3, 4, 5, 6, 7, 11
WRITE, ALLOC, EXECUTE = 1, 2, 4
REL64, REL32_LO, REL32_HI = 5, 10, 11
LOAD_SEGMENT, DYNAMIC_SEGMENT, NOTE_SEGMENT, SEGMENTS = 1, 2, 4, 5
GLOBAL = 1


@dataclass
class _SectionHeader:
    name: int = 0
    type: int = 0
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 1
    entry_size: int = 0


@dataclass(eq=False)
class _Section:
    name: bytes
    header: _SectionHeader
    data: bytearray


def _read_string(table: bytes | bytearray, start: int) -> bytes:
    return bytes(table[start : table.index(0, start)])


def _read_sections(image: bytes) -> list[_Section]:
    *_, start, _, _, _, _, _, count, names = HEADER.unpack_from(image)
    headers = [
        _SectionHeader(*SECTION.unpack_from(image, start + i * SECTION.size)) for i in range(count)
    ]
    contents = [bytearray(image[h.offset : h.offset + h.size]) for h in headers]
    return [
        _Section(_read_string(contents[names], h.name), h, x) for h, x in zip(headers, contents)
    ]


def link(image: bytes) -> bytes:
    """Link an object file. What a kernel never needs, such as an undefined symbol, is a RuntimeError."""
    given = _read_sections(image)
    (table,) = (s for s in given if s.header.type == SYMTAB)
    symbols, names = list(SYMBOL.iter_unpack(table.data)), given[table.header.link].data
    exported = [symbol for symbol in symbols if symbol[1] >> 4 == GLOBAL]
    for name, _, _, section_number, _, _ in exported:
        if not 0 < section_number < len(given):
            raise RuntimeError(f"the symbol {_read_string(names, name).decode()} is undefined")

    def new(name: bytes, type: int, flags: int, data: bytes | bytearray, size: int = 0) -> _Section:
        header = _SectionHeader(type=type, flags=flags, alignment=8 if size else 1, entry_size=size)
        return _Section(name, header, bytearray(data))

    # One bucket, whose chain goes through every symbol.
    count, blank = len(exported) + 1, bytes(SYMBOL.size * (len(exported) + 1))
    chain = struct.pack(f"<{count + 3}I", 1, count, count - 1, 0, *range(count - 1))
    dynsym, symtab = (
        new(*x, blank, SYMBOL.size) for x in ((b".dynsym", DYNSYM, ALLOC), (b".symtab", SYMTAB, 0))
    )
    dynstr, strtab = new(b".dynstr", STRTAB, ALLOC, names), new(b".strtab", STRTAB, 0, names)
    hashes = new(b".hash", HASH, ALLOC, chain, 4)
    dynamic = new(b".dynamic", DYNAMIC, ALLOC | WRITE, bytes(6 * 16), 16)
    (note,) = (s for s in given if s.header.type == NOTE and s.header.flags & ALLOC)
    loaded = [s for s in given if s.header.flags & ALLOC and s is not note and s.data]
    if any(s.header.type != PROGBITS or s.header.flags & WRITE for s in loaded):
        raise RuntimeError("a kernel has writable data")
    code = [s for s in loaded if s.header.flags & EXECUTE]
    constant = [note, dynsym, hashes, dynstr, *(s for s in loaded if s not in code)]
    labels = new(b".shstrtab", STRTAB, 0, b"\0")
    kept = [new(b"", 0, 0, b""), *constant, *code, dynamic, symtab, strtab, labels]
    for section in kept[1:]:
        section.header.name = len(labels.data)
        labels.data += section.name + b"\0"
    end = _lay_out(kept[1:], starts_page=[code[0], dynamic])

    for user, used in (dynsym, dynstr), (symtab, strtab), (hashes, dynsym), (dynamic, dynstr):
        user.header.link, user.header.info = kept.index(used), int(user in (dynsym, symtab))
    for i, (name, info, other, section_number, value, size) in enumerate(exported, 1):
        entry = (
            name,
            info,
            other,
            kept.index(given[section_number]),
            given[section_number].header.address + value,
            size,
        )
        for section in dynsym, symtab:
            SYMBOL.pack_into(section.data, i * SYMBOL.size, *entry)
    tags = {6: dynsym.header.address, 11: SYMBOL.size, 5: dynstr.header.address, 10: len(names)}
    entries = [*tags.items(), (4, hashes.header.address), (0, 0)]
    dynamic.data[:] = b"".join(struct.pack("<QQ", *entry) for entry in entries)
    for section in given:
        if section.header.type == RELA and given[section.header.info] in kept:
            _relocate(given[section.header.info], section, symbols, given)

    segments = [
        _pack_segment(LOAD_SEGMENT, 4, 0, constant[-1], PAGE),
        _pack_segment(LOAD_SEGMENT, 5, code[0].header.offset, code[-1], PAGE),
        _pack_segment(LOAD_SEGMENT, 6, dynamic.header.offset, dynamic, PAGE),
        _pack_segment(DYNAMIC_SEGMENT, 6, dynamic.header.offset, dynamic, 8),
        _pack_segment(NOTE_SEGMENT, 4, note.header.offset, note, 4),
    ]
    identity, _, machine, version, _, _, _, flags, *_ = HEADER.unpack_from(image)
    sizes = HEADER.size, SEGMENT.size, SEGMENTS, SECTION.size, len(kept), kept.index(labels)
    header = HEADER.pack(
        identity, SHARED_OBJECT, machine, version, 0, HEADER.size, end, flags, *sizes
    )
    result = bytearray(header + b"".join(segments)).ljust(end, b"\0")
    for section in kept[1:]:
        result[section.header.offset : section.header.offset + len(section.data)] = section.data
    headers = [replace(kept[0].header, alignment=0), *(section.header for section in kept[1:])]
    return bytes(result) + b"".join(SECTION.pack(*astuple(each)) for each in headers)


def _lay_out(sections: list[_Section], starts_page: list[_Section]) -> int:
    """Give each section an offset, which is its address too, and return where their headers go."""
    end = HEADER.size + SEGMENTS * SEGMENT.size
    for section in sections:
        header = section.header
        header.offset = end + -end % (PAGE if section in starts_page else header.alignment or 1)
        header.address = header.offset if header.flags & ALLOC else 0
        header.size = len(section.data)
        end = header.offset + header.size
    return end + -end % 8


def _pack_segment(type: int, rights: int, start: int, last: _Section, alignment: int) -> bytes:
    size = last.header.offset + last.header.size - start
    return SEGMENT.pack(type, rights, start, start, start, size, size, alignment)


def _relocate(
    section: _Section, entries: _Section, symbols: list[tuple[int, ...]], given: list[_Section]
) -> None:
    for offset, type, symbol, addend in RELOCATION.iter_unpack(entries.data):
        _, _, _, section_number, value, _ = symbols[symbol]
        if type not in (REL64, REL32_LO, REL32_HI) or not 0 < section_number < len(given):
            raise RuntimeError(f"a kernel has a relocation of type {type} that cannot be resolved")
        distance = (
            given[section_number].header.address + value + addend - section.header.address - offset
        )
        whole = struct.pack("<q", distance)
        part = {REL64: whole, REL32_LO: whole[:4], REL32_HI: whole[4:]}[type]
        section.data[offset : offset + len(part)] = part
