"""The tuning file is JSON, and records the fastest kernel for each device and problem.

    {"format": "opkernels tuning", "version": 1,
     "devices": {DEVICE: {PROBLEM: {"kernel": NAME, "seconds": TIME}}}}

The wording of the keys is part of the format. Saving preserves any other content of the file.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opkernels._core import activations
from opkernels._core.device import Device
from opkernels._core.entries import warn_caller
from opkernels._core.files import replacing

FORMAT, VERSION = "opkernels tuning", 1
MAX_FILE_BYTES = 64 << 20  # This is enough for about 200,000 entries.
LOCK_TIMEOUT = 60  # the seconds to wait for another writer
Key = tuple[str, str]


def key(p: Any, device: Device) -> Key:
    """Return the device's key and the problem's key.

    Neither includes the number of threads, since results must not depend on it.
    """
    sizes, taps, strides, dilations, *_ = ("x".join(map(str, n)) for n in zip(*p.axes, strict=True))
    padding = ",".join(f"{axis.before},{axis.after}" for axis in p.axes)
    problem = (
        f"{p.dtype} {p.layout} batch={p.batch} size={sizes}"
        f" in={p.groups * p.group_in} out={p.groups * p.group_out} groups={p.groups}"
        f" kernel={taps} stride={strides} dilation={dilations} padding={padding}"
        f" activation={p.activation or 'none'} precision={p.precision}"
    ) + f" padding_mode={p.border}" * (p.border != "zeros")
    return f"{device.kind}: {device.model}", problem


def winner(winners: Mapping[Key, str], p: Any, device: Device) -> str | None:
    """Return the name of the kernel that won for a problem, or None.

    Release 0.1.0 did not fuse activations such as SiLU, so its tuning files list those layers
    without an activation. Such entries still apply.
    """
    name = winners.get(key(p, device))
    if name is None and p.activation not in activations.BASIC:
        return winners.get(key(dataclasses.replace(p, activation=None), device))
    return name


def load(path: Path) -> dict[Key, str]:
    """Return the winning kernels by key. An absent or unusable file gives an empty dict."""
    document = _read(path)
    return {
        (device, problem): entry["kernel"]
        for device, entries in (document["devices"] if document else {}).items()
        for problem, entry in entries.items()
    }


def save(path: Path, key: Key, kernel: str, seconds: float) -> bool:
    """Merge a winner into the file's current contents. Return False if the file is unusable."""
    import filelock

    if _read(path) is None:  # Do not even create a lock file beside an unrelated file.
        return False
    try:
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{target}.lock", timeout=LOCK_TIMEOUT):
            if (document := _read(path)) is None:
                return False
            entries = document["devices"].setdefault(key[0], {})
            entries[key[1]] = {"kernel": kernel, "seconds": float(f"{seconds:.4g}")}
            with replacing(path) as file:
                file.write(json.dumps(document, indent=1).encode() + b"\n")
    except OSError as error:
        raise OSError(f"the tuning was not saved in {path}: {error}") from error
    return True


def _read(path: Path) -> dict[str, Any] | None:
    """Return the parsed file, or warn and return None if it is unusable.

    An absent or empty file gives a document without entries.
    """
    try:
        if path.exists() and (not path.is_file() or path.stat().st_size > MAX_FILE_BYTES):
            raise ValueError("it is not a tuning file")
        content = path.read_bytes() if path.exists() else b""
        if not content.strip():
            return {"format": FORMAT, "version": VERSION, "devices": {}}
        return _checked(json.loads(content))
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        reason = f"it is damaged, or not JSON ({error})"
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    warn_caller(f"{path} is not used for tuning, and is left alone: {reason}")
    return None


def _checked(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError("it is not a tuning file of opkernels")
    if (version := document.get("version")) != VERSION:
        raise ValueError(f"it has version {version!r:.20}, and this opkernels reads {VERSION}")
    devices = document.get("devices")
    if not isinstance(devices, dict) or not all(isinstance(d, dict) for d in devices.values()):
        raise ValueError('it is damaged: "devices" must hold an object for each device')
    for problem, entry in (item for entries in devices.values() for item in entries.items()):
        if not isinstance(entry, dict) or not isinstance(entry.get("kernel"), str):
            raise ValueError(f'it is damaged: "{problem:.200}" names no kernel')
    return document
