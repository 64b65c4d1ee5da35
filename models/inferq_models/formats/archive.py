"""Unpacks a tar archive of models, never outside its folder or past a size limit."""

import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from inferq_models.faults import raise_if_disk
from inferq_models.formats.files import inside, is_junk, place, refuse, too_large

SUFFIXES = (".tar.gz", ".tgz", ".tar")
_MOST_MEMBERS = 100_000


def unpack(archive: Path, folder: Path, max_bytes: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    total = 0
    try:
        with tarfile.open(archive) as members:
            for count, member in enumerate(members):
                total += member.size
                if total > max_bytes:
                    raise too_large(archive.name, max_bytes)
                if count >= _MOST_MEMBERS:
                    raise refuse(f"{archive.name} holds more than {_MOST_MEMBERS:,} files. Pack only the model's.")
                if PurePosixPath(member.name).parts:
                    name = inside(member.name, archive.name)
                    if not member.isdir() and not is_junk(name):
                        total += _extract(members, member, folder, archive.name)
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise_if_disk(error, folder)
        reason = getattr(error, "strerror", None) or str(error).partition(":")[0]
        raise refuse(
            f"{archive.name} does not unpack as a .tar.gz archive ({reason}). Pack or copy it again."
        ) from None
    if total > max_bytes:
        raise too_large(archive.name, max_bytes)


def _extract(members: tarfile.TarFile, member: tarfile.TarInfo, folder: Path, archive: str) -> int:
    """Returns the bytes that the member adds beyond its own size."""
    target = folder / member.name
    # An earlier member of this name may be a hard link, which writing would change under its other name too.
    target.unlink(missing_ok=True)
    if member.islnk():
        place(folder / inside(member.linkname, archive), target)
        return target.stat().st_size
    content = members.extractfile(member) if member.isfile() else None
    if content is None:
        raise refuse(f"{archive} holds {member.name}, a link or special file. Pack it with `tar --dereference`.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        shutil.copyfileobj(content, file, 1 << 20)
    return 0
