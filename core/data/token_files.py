"""Megatron's `.bin` and `.idx` token files.

`.bin` holds the tokens end to end. `.idx` is little-endian: a header, each sequence's length
(int32), each sequence's byte offset (int64), then the first sequence of each document and the
number of sequences (int64).
"""

import bisect
import hashlib
import os
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from yafsdp.data.errors import DataError

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, document entries
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_MAX_SEQUENCE = 2**31 - 1
_CHUNK = 2**20
_PROBE_BLOCKS, _PROBE_BLOCK_BYTES = 64, 2**17


def map_array(path: str | Path, dtype: str = "u1") -> np.ndarray:
    """Memory-maps a file, so that a host's ranks share its pages and read them on demand."""
    if not os.path.getsize(path):
        return np.empty(0, dtype)
    return np.memmap(path, dtype, mode="r").view(np.ndarray)


def sync_and_close(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
    file.close()


class TokenFile:
    """A `.bin` and `.idx` pair. Opening checks them against each other, in constant time."""

    def __init__(self, prefix: str | Path) -> None:
        self.bin, self.idx = f"{prefix}.bin", f"{prefix}.idx"
        try:
            self._index, self._bytes = map_array(self.idx), map_array(self.bin)
        except OSError as error:
            raise DataError(
                f"{error.filename or prefix}: {error.strerror}; token files come as a .bin and "
                "an .idx, which `yafsdp prepare` and Megatron's preprocess_data.py write"
            ) from None
        if self._index[: len(_MAGIC)].tobytes() != _MAGIC or self._index.size < _HEADER.size:
            raise self._damaged(self.idx, "is not a Megatron index")
        _, version, code, count, entries = _HEADER.unpack_from(self._index.data)
        if version != 1 or code not in _DTYPES:
            raise self._damaged(self.idx, f"has version {version} and dtype code {code}")
        size = _HEADER.size + 12 * count + 8 * entries
        if self._index.size != size:
            raise self._damaged(self.idx, f"has {self._index.size:,} bytes in place of {size:,}")
        self.lengths = np.frombuffer(self._index, "<i4", count, _HEADER.size)
        self._offsets = np.frombuffer(self._index, "<i8", count, _HEADER.size + 4 * count)
        self._doc_index = np.frombuffer(self._index, "<i8", entries, _HEADER.size + 12 * count)
        self.documents = max(entries - 1, 0)
        self._width = np.dtype(_DTYPES[code]).itemsize
        size = int(self._offsets[-1]) + int(self.lengths[-1]) * self._width if count else 0
        if self._bytes.size != size or size % self._width:
            state = "is cut short" if self._bytes.size < size else "does not match its .idx"
            raise self._damaged(self.bin, f"{state}: it has {self._bytes.size:,} of {size:,} bytes")
        self.tokens = self._bytes.view(_DTYPES[code])

    @staticmethod
    def _damaged(path: str, problem: str) -> DataError:
        return DataError(f"{path} {problem}; copy both files again, or rerun `yafsdp prepare`")

    def sequence(self, index: int) -> slice:
        """Returns the slice of `tokens` that holds a sequence."""
        start = int(self._offsets[index]) // self._width
        return slice(start, start + int(self.lengths[index]))

    def document_start(self, index: int) -> int:
        """The token position at which a document begins."""
        sequence = int(self._doc_index[index])
        if not 0 <= sequence <= len(self.lengths):
            raise self._damaged(self.idx, "has its documents out of order")
        return self.sequence(sequence).start if sequence < len(self.lengths) else len(self.tokens)

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """The token positions in [start, stop) at which a document begins."""
        # The header leaves these arrays unaligned, and np.searchsorted would copy them whole.
        low = bisect.bisect_left(self._offsets, start * self._width)
        high = bisect.bisect_left(self._offsets, stop * self._width, low)
        first = bisect.bisect_left(self._doc_index, low)
        sequences = self._doc_index[first : bisect.bisect_left(self._doc_index, high, first)]
        if sequences.size and not low <= sequences.min() <= sequences.max() < high:
            raise self._damaged(self.idx, "has its documents out of order")
        starts = self._offsets[sequences] // self._width
        if starts.size and not start <= starts.min() <= starts.max() < stop:
            raise self._damaged(self.idx, "has its sequences out of order")
        return starts

    def probe(self) -> tuple[str, int, int]:
        """Returns a digest and the lowest and highest id, from at most 8 MiB of each file."""
        digest = hashlib.sha256(str((self._bytes.size, self._index.size)).encode())
        blocks = _probe_blocks(self.tokens)
        for block in [*blocks, *_probe_blocks(self._index)]:
            digest.update(block.data)
        low = min((int(block.min()) for block in blocks), default=0)
        high = max((int(block.max()) for block in blocks), default=0)
        return digest.hexdigest()[:24], low, high


def _probe_blocks(array: np.ndarray) -> list[np.ndarray]:
    """Returns evenly spaced blocks that include both ends, or all of a small array."""
    size = _PROBE_BLOCK_BYTES // array.itemsize
    if array.size <= size * _PROBE_BLOCKS:
        return [array] if array.size else []
    starts = (i * (array.size - size) // (_PROBE_BLOCKS - 1) for i in range(_PROBE_BLOCKS))
    return [array[start : start + size] for start in starts]


class TokenWriter:
    """Writes each document as one sequence, in memory that does not grow with the corpus."""

    def __init__(self, prefix: str | Path, vocab_size: int) -> None:
        self._code = 8 if vocab_size <= 2**16 else 4
        self._dtype = np.dtype(_DTYPES[self._code])
        self._bin = Path(f"{prefix}.bin").open("wb")  # noqa: SIM115
        self._idx = Path(f"{prefix}.idx").open("w+b")  # noqa: SIM115
        self._idx.seek(_HEADER.size)
        self._length = self.documents = self.tokens = 0
        self._digests = hashlib.sha256(), hashlib.sha256()

    def write(self, tokens: np.ndarray) -> None:
        """Adds to the current document."""
        if self._length + len(tokens) > _MAX_SEQUENCE:
            self.end_document()
        data = tokens.astype(self._dtype).data
        self._bin.write(data)
        self._digests[0].update(data)
        self._length += len(tokens)
        self.tokens += len(tokens)

    def end_document(self) -> None:
        length = struct.pack("<i", self._length)
        self._idx.write(length)
        self._digests[1].update(length)
        self._length, self.documents = 0, self.documents + 1

    def finish(self) -> str:
        """Completes both files on disk, and returns a digest of the documents."""
        count, end = self.documents, 0
        for start in range(0, count, _CHUNK):
            self._idx.seek(_HEADER.size + 4 * start)
            lengths = np.frombuffer(self._idx.read(4 * min(_CHUNK, count - start)), "<i4")
            sizes = lengths.astype("<i8") * self._dtype.itemsize
            self._idx.seek(0, os.SEEK_END)
            self._idx.write((end + np.cumsum(sizes) - sizes).data)
            end += int(sizes.sum())
        for start in range(0, count + 1, _CHUNK):
            self._idx.write(np.arange(start, min(start + _CHUNK, count + 1), dtype="<i8").data)
        self._idx.seek(0)
        self._idx.write(_HEADER.pack(_MAGIC, 1, self._code, count, count + 1))
        sync_and_close(self._bin)
        sync_and_close(self._idx)
        return hashlib.sha256(b"".join(d.digest() for d in self._digests)).hexdigest()[:24]

    def close(self) -> None:
        self._bin.close()
        self._idx.close()
