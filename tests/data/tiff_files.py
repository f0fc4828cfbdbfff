"""A TIFF writer for the layouts that Pillow and OpenCV do not write."""

import struct
from pathlib import Path

import numpy as np


def write_tiff(path, pixels, *, is_planar=False, photometric=None, byte_order="<"):
    """Write (H, W) or (H, W, samples) `pixels` uncompressed, in strips of 8 rows."""
    pixels = np.atleast_3d(pixels).astype(pixels.dtype.newbyteorder(byte_order))
    height, width, sample_count = pixels.shape
    planes = pixels.transpose(2, 0, 1) if is_planar else [pixels]
    strips = [plane[top : top + 8].tobytes() for plane in planes for top in range(0, height, 8)]
    sizes = list(map(len, strips))
    fields = {
        256: [width],
        257: [height],
        258: [8 * pixels.itemsize] * sample_count,
        259: [1],
        262: [photometric or (2 if sample_count > 2 else 1)],
        273: 8 + np.cumsum([0, *sizes[:-1]]),
        277: [sample_count],
        278: [8],
        279: sizes,
        284: [2 if is_planar else 1],
        339: ["uif".index(pixels.dtype.kind) + 1] * sample_count,
    }
    body, directory = b"".join(strips), struct.pack(f"{byte_order}H", len(fields))
    for tag, values in fields.items():
        value = values[0] if len(values) == 1 else 8 + len(body)
        directory += struct.pack(f"{byte_order}HHII", tag, 4, len(values), value)
        body += np.asarray(values, f"{byte_order}u4").tobytes()
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(f"{byte_order}HI", 42, 8 + len(body))
    Path(path).write_bytes(header + body + directory + bytes(4))
