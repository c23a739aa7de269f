"""Opens a file as a stream of decompressed bytes, by its signature and not by its name."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from incrowd.errors import UserError
from incrowd.io.limits import check_compression_ratio

DECOMPRESSION_ERRORS = (EOFError, zlib.error, zipfile.BadZipFile, lzma.LZMAError, zstd.ZstdError)
_UNSUPPORTED = {
    "a tar archive": rb".{257}ustar(?:\0| {2}\0)",
    "a 7z archive": rb"7z\xbc\xaf\x27\x1c",
    "a RAR archive": rb"Rar!\x1a\x07",
    "LZ4 data": rb"\x04\x22\x4d\x18",
    "Unix compress data": rb"\x1f\x9d",
    "a nested archive or workbook": rb"PK\x03\x04|\x1f\x8b",
    "a compressed Parquet or Feather file": rb"PAR1\x15|ARROW1\0",
}


@contextmanager
def open_decompressed(path: Path) -> Iterator[io.BufferedReader]:
    """The stream raises `UserError` as soon as it exceeds the limit on decompressed size."""
    with ExitStack() as stack:
        file = stream = stack.enter_context(path.open("rb"))
        for signature, open_format in _OPENERS.items():
            if re.match(signature, file.peek(16)):
                content = stack.enter_context(open_format(file))
                stream = stack.enter_context(io.BufferedReader(_LimitedStream(content, file)))
                break
        for description, signature in _UNSUPPORTED.items():
            if re.match(signature, stream.peek(512), re.DOTALL):
                raise UserError(f"The file holds {description}. Extract the table from it first.")
        yield stream


class _LimitedStream(io.RawIOBase):
    def __init__(self, content: Any, compressed_file: IO[bytes]) -> None:
        self._content, self._compressed_file, self._size = content, compressed_file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        byte_count: int = self._content.readinto(buffer)
        self._size += byte_count
        check_compression_ratio(self._compressed_file.tell(), self._size)
        return byte_count


def _open_zip_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir()
        and not any(
            part.startswith((".", "__MACOSX")) for part in PurePosixPath(member.filename).parts
        )
    ]
    if len(members) != 1:
        raise UserError(
            f"The zip archive holds {len(members)} files, and must hold exactly one. "
            "Extract the table from it first."
        )
    try:
        return archive.open(members[0])
    except RuntimeError:  # NotImplementedError is one too
        raise UserError(
            "The zip archive is encrypted, or uses an unsupported compression method. "
            "Extract the table from it first."
        ) from None


_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
    rb"PK(?:\x03\x04|\x05\x06)": _open_zip_member,
}
