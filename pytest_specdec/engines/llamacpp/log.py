"""What a server's log says about how it started."""

import re

_PREFIX = re.compile(r"^(\d+\.){3}\d+ ")
_TROUBLE = re.compile(r"^E |error|fail|invalid|unknown|abort|assert|out of memory", re.IGNORECASE)
_CANNOT = re.compile(r"unknown (model architecture|speculative).*|model doesn't contain MTP.*")
_IMPLEMENTATION = re.compile(r"adding speculative implementation '([\w-]+)'")
_IN_RAM = re.compile(r"^(CPU|AMX)|_Host")
_FALLBACK = "speculative type is not explicitly enabled"


def likely_cause(log: str) -> str:
    lines = [_PREFIX.sub("", line).strip() for line in log.splitlines() if line.strip()]
    telling = [line for line in lines if _TROUBLE.search(line)]
    # The first error is the cause, and the last ones often only repeat that it failed.
    earlier_errors = [line for line in telling[:-4] if line.startswith("E ")][-8:]
    shown = [earlier_errors[0], *telling[-3:]] if earlier_errors else telling[-4:]
    return " | ".join(line[:200] for line in shown or lines[-2:]) or "its log is empty"


def cannot_run(log: str) -> str | None:
    """Why this build can't load this model at all."""
    match = _CANNOT.search(log)
    return match[0].strip() if match else None


def substituted(log: str, spec_type: str) -> str | None:
    """What the server runs in place of `spec_type`: some builds list kinds that they lack."""
    running = set(_IMPLEMENTATION.findall(log)) | ({"draft-simple"} if _FALLBACK in log else set())
    if "draft-simple" in running and "draft-simple" not in spec_type.split(","):
        return "draft-simple"
    return None


def detected_a_kind(log: str) -> bool:
    """From the draft file, where no --spec-type was given."""
    return "auto-detected speculative type" in log


def speculation_off(log: str) -> str | None:
    match = re.search(r"failed to initialize speculative.*|speculative decoding not supp.*", log)
    return match[0].strip() if match else None


def system_info(log: str) -> str:
    match = re.search(r"system_info: (.*)", log)
    return match[1].strip() if match else ""


def clamped_k(log: str) -> int | None:
    match = re.search(r"exceeds the trained block size.*clamping to (\d+)", log)
    return int(match[1]) if match else None


def gpu_layers(log: str) -> int | None:
    """The target's, which loads first."""
    match = re.search(r"offloaded (\d+)/\d+ layers to GPU", log)
    return int(match[1]) if match else None


def gpu_weights_mib(log: str) -> int | None:
    """The target's. Its buffers are listed right after its layers."""
    listed = re.search(r"offloaded \d+/\d+ layers to GPU\s(.*model buffer size.*\s)+", log)
    buffers = re.findall(r"(\S+) model buffer size = +([\d.]+)", listed[0] if listed else "")
    return round(sum(float(mib) for name, mib in buffers if not _IN_RAM.search(name))) or None


def draft_file(log: str) -> str | None:
    match = re.search(r"loading draft model '(.*)'", log)
    return match[1] if match else None


def address(log: str) -> str | None:
    """It is logged once the model has loaded."""
    match = re.search(r"listening on (\w+://\S+)", log)
    return match[1] if match else None


def out_of_memory(log: str) -> bool:
    return bool(re.search(r"out of memory|OutOf\w*Memory|(failed|unable) to allocate", log))


def port_was_taken(log: str) -> bool:
    return "couldn't bind" in log


def config_file(log: str) -> str | None:
    """The user's, which comes after the system's."""
    return next((path.strip() for path in re.findall(r"using config file: (.*)", log)[::-1]), None)


def cpu_features(system_info: str) -> list[str] | None:
    return re.findall(r"\b([A-Z]\w*) = 1\b", system_info) if system_info else None
