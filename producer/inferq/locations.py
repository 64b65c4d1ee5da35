"""Tells URLs, `data:` URIs and pictures' files by their look."""

import base64
import binascii
import re
from urllib.parse import unquote_to_bytes

from inferq.errors import InferqError

NO_SCHEME = "As a URL it lacks a scheme, such as https://."
DATA_URI = re.compile(r"data:(?:[\w.+-]+/[\w.+*-]+)?(?:; ?[\w.+=-]+)*,", re.IGNORECASE)

_URL = re.compile(r"(https?|s3|file)://", re.IGNORECASE)
_BARE_HOST = re.compile(r"//[\w-]+(\.[\w-]+)+(:\d+)?/|([\w-]+\.)+([a-z]{2,}|\d+(?=:))(:\d+)?/", re.IGNORECASE)
_IMAGE_NAME = re.compile(
    r"\.(p?jpe?g|jpe|jfif|mpo|a?png|gif|webp|bmp|dib|tiff?|hei[cf]s?|hif|avifs?|jp[2fx]|j2[ck]|p[bgpnf]m"
    r"|ico|psd|qoi|pcx|dds|sgi|tga)$",
    re.IGNORECASE,
)
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|....ftyp(hei[cx]|m[is]f1|avi[fs])|II[*+]\0|MM\0[*+]"
    rb"|\0\0\0\x0c(jP  |JXL )|\xff\x4f\xff\x51|\xff\x0a|qoif|8BPS\0|DDS \x7c|P[56]\s\d",
    re.DOTALL,
)
_RAW = "3fr arw cr2 cr3 crw dcr dng erf fff gpr iiq kdc mef mos mrw nef nrw orf pef raf raw rw2 rwl sr2 srf srw x3f"
_UNREAD = dict.fromkeys(_RAW.split(), "a camera's raw file") | {
    "jxl": "a JPEG XL file",
    "jxr": "a JPEG XR file",
    "wdp": "a JPEG XR file",
    "bpg": "a BPG file",
    "exr": "an OpenEXR file",
    "hdr": "a Radiance file",
    "dcm": "a DICOM file",
    "xcf": "a GIMP file",
    "svg": "an SVG drawing",
    "svgz": "an SVG drawing",
    "eps": "a PostScript drawing",
    "psb": "a PSB file",
}


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def is_data_uri(text: str) -> bool:
    return bool(DATA_URI.match(text))


def is_remote(text: str) -> bool:
    """Whether it names an image without naming a local file."""
    return is_data_uri(text) or (is_url(text) and text[:5].lower() != "file:")


def lacks_scheme(text: str) -> bool:
    """Whether it starts with a host, as `www.shop.example/a.jpg` and `//cdn.example/a.jpg` do."""
    return bool(_BARE_HOST.match(text[:300]))


def has_image_name(text: str) -> bool:
    """Whether its extension is that of a format that inferq decodes."""
    return bool(_IMAGE_NAME.search(text[-8:]))


def unread_format(name: str) -> str | None:
    """What the file is, if its extension is that of a picture that inferq cannot decode."""
    _, dot, extension = name.rpartition(".")
    return _UNREAD.get(extension.lower()) if dot else None


def starts_like_image(data: bytes) -> bool:
    return bool(_IMAGE_START.match(data))


def data_of(uri: str) -> bytes:
    """The bytes in a `data:` URI. Its base64 may be wrapped, unpadded or in the alphabet for URLs."""
    header, _, payload = uri.partition(",")
    data = unquote_to_bytes(payload.encode(errors="replace"))
    try:
        return base64.urlsafe_b64decode(data + b"==") if header.lower().endswith("base64") else data
    except binascii.Error:
        raise InferqError("bad_input", "The data: URI is cut short, or is not base64.") from None
