"""Says what a file that did not decode really is."""

import re

_EXPORT = "Export it as PNG or JPEG first."
_FRAME = "Send one of its frames as PNG or JPEG."
_UNPACK = "Unpack it and send the images inside."
_ADDRESS = "Check that it is the image's own address."
_TEXT = rb"(?:\xef\xbb\xbf)?\s*"

_IMAGES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "WebP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftypavi[fs]",
    "HEIF": rb"....ftyp(?:hei|hev|m[is]f1)",
    "BMP": rb"BM....\0\0\0\0",
}
_OTHERS = (
    (rb"%PDF", "a PDF document", _EXPORT),
    (rb"%!PS|\xc5\xd0\xd3\xc6", "a PostScript document", _EXPORT),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "a JPEG XL file, which inferq does not read", _EXPORT),
    (rb"v/1\x01", "an OpenEXR file, which inferq does not read", _EXPORT),
    (rb".{128}DICM", "a DICOM file, which inferq does not read", _EXPORT),
    (rb"....ftypcrx|FUJIFILMCCD|IIR[OS]|IIU\0", "a camera's raw file, which inferq does not read", _EXPORT),
    (rb"ID3|fLaC|OggS|RIFF....WAVE|....ftypM4A", "an audio file, not an image", "Send a picture."),
    (rb"....(?:ftyp|moov)|\x1aE\xdf\xa3|RIFF....AVI |FLV\x01|\0\0\x01[\xb3\xba]", "a video, not an image", _FRAME),
    (rb"PK(?:\x03\x04|\x05\x06)", "a zip archive, not an image", _UNPACK),
    (rb"\x1f\x8b", "a gzip archive, not an image", _UNPACK),
    (rb".{257}ustar", "a tar archive, not an image", _UNPACK),
    (rb"\0\x05\x16\x07", "a macOS metadata file, not an image", "Leave out the files whose names start with '._'."),
    (rb"version https://git-lfs", "a Git LFS pointer, not an image", "Run `git lfs pull`."),
    (
        _TEXT + rb"(?=<).*?<?(?i:!doctype html|(?<=<)(?:html|head|body)\b)",
        "an HTML page, not an image",
        "Does it need a login?",
    ),
    (_TEXT + rb"(?=<).*?<svg\b", "an SVG drawing, not a raster image", _EXPORT),
    (_TEXT + rb"<\?xml", "an XML document, not an image", _ADDRESS),
    (_TEXT + rb"<[A-Za-z!]", "an HTML page, not an image", "Does it need a login?"),
    (_TEXT + rb"(?:\{\s*[\"}]|\[\s*[\[\]{\"\d])", "a JSON document, not an image", _ADDRESS),
    (rb"data:image/|/9j/|iVBORw0KGgo", "an image in base64", "Decode it and send the bytes."),
    (rb"\0+\Z", "filled with zeros, not an image", "Download or copy it again."),
    (rb"[^\0-\x08\x0e-\x1f]+\Z", "text, not an image", _ADDRESS),
)


class Unsupported(ValueError):
    """A whole file of a kind that would be misread. Its text says what the file is."""

    def explained(self) -> str:
        return f"is {self}, which inferq does not read. {_EXPORT}"


def explain(data: bytes, reason: str | None) -> str:
    """The rest of a sentence that starts with the file's name. `reason` is the decoder's, if one took the file."""
    if not data:
        return "is empty (0 bytes). Download or copy it again."
    head = data[:2048]
    for kind, pattern in _IMAGES.items():
        if re.match(pattern, head, re.DOTALL):
            if reason is None:
                return f"is a truncated or damaged {kind} file, or a variant that inferq does not read. {_EXPORT}"
            return f"is a truncated or damaged {kind} file ({reason}). Download or copy it again."
    for pattern, kind, remedy in _OTHERS:
        if re.match(pattern, head, re.DOTALL):
            return f"is {kind}. {remedy}"
    if reason:
        return f"is a truncated or damaged image ({reason}). Download or copy it again."
    return f"is not an image in a format that inferq reads: it starts with {head[:8].hex(' ')}. {_EXPORT}"
