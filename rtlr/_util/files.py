"""Writing a file so that a crash leaves the old one or the new one, never half of either."""

import errno
import io
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PARTIAL = ".rtlr-partial"


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file to be replaced whole. A link is followed, and a pipe or device is written to."""
    with errors_naming(path):
        is_stream = is_standard_output(path) or (path.exists() and not path.is_file())
        with _sending(path) if is_stream else _replacing(Path(os.path.realpath(path))) as file:
            yield file


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """The system's errors name the file that failed, which may be a temporary one, or none."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def is_standard_output(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    except (OSError, ValueError, AttributeError):  # No such file, or an output that is none.
        return False


def sync(fileno: int) -> None:
    """Waits until what was written to an open file, and flushed, is on the disk."""
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's own cache.
        import fcntl

        with suppress(OSError):  # Not every file system has it.
            fcntl.fcntl(fileno, fcntl.F_FULLFSYNC)
            return
    os.fsync(fileno)


def sync_folder(folder: Path) -> None:
    """Waits until a file's new name in this folder is on the disk."""
    if sys.platform == "win32":  # It cannot open a folder.
        return
    try:
        fileno = os.open(folder, os.O_RDONLY)
    except PermissionError:  # A drop box can be written to, but not opened.
        return
    try:
        sync(fileno)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts sync no folders.
            raise
    finally:
        os.close(fileno)


@contextmanager
def _replacing(target: Path) -> Iterator[IO[bytes]]:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(uuid.uuid4().hex + PARTIAL)
    try:
        with partial.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            yield file
            file.flush()
            sync(file.fileno())
        partial.replace(target)
        sync_folder(target.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _sending(path: Path) -> Iterator[IO[bytes]]:
    """Gathered first, since a writer may seek, and what is sent cannot be taken back."""
    yield (gathered := io.BytesIO())
    if is_standard_output(path):  # Opening it again would empty a file that the shell appends to.
        sys.stdout.flush()
        with open(sys.stdout.fileno(), "wb", closefd=False) as output:
            output.write(gathered.getbuffer())
    else:
        path.write_bytes(gathered.getbuffer())


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as file:
        file.write(data)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


def write_figure(path: Path, figure: "Figure") -> None:
    with atomic(path) as file:
        figure.savefig(file, format=path.suffix[1:] or "png")
