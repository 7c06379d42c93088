"""Options and output that the commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from meanfield import checks
from meanfield.checks import Floats
from meanfield.errors import InputError
from meanfield.results import plain
from meanfield.saving import FORMAT_VERSION

_ACTIVATION_HELP = "A name such as tanh or gelu, or a formula in x such as 'x / (1 + abs(x))'."

Act = Annotated[str, Argument(metavar="ACTIVATION", help=_ACTIVATION_HELP, show_default=False)]
Acts = Annotated[list[str], Argument(metavar="ACTIVATION...", help=_ACTIVATION_HELP, show_default=False)]
BiasVar = Annotated[float, Option(help="The variance of each bias.")]
Q0 = Annotated[float, Option(help="The variance at layer 0.")]
Rate = Annotated[float, Option(help="The fraction of units dropped.")]
Seed = Annotated[int, Option(help="The same seed gives the same networks.")]
Dtype = Annotated[str, Option(help="float32 or float64.")]
Device = Annotated[str | None, Option(help="Such as cpu or gpu:1; all of JAX's devices otherwise.")]
Json = Annotated[bool, Option("--json", help="Print strict JSON, and nothing else, on stdout.")]
Figure = Annotated[Path | None, Option("--output", "-o", help="Write a figure: .png, .svg or .pdf.")]


def emit(data: dict[str, Any], text: str, as_json: bool) -> None:
    print(json.dumps(plain({"format_version": FORMAT_VERSION, **data}), allow_nan=False) if as_json else text)


def parse_axis(flag: str, text: str | None, count: int = 301) -> Floats | None:
    """LOW:HIGH, LOW:HIGH:COUNT, or values with commas between them."""
    if text is None:
        return None
    try:
        numbers = [float(part) for part in text.split(":" if ":" in text else ",")]
        if ":" in text and len(numbers) > 3:
            raise ValueError
    except ValueError:
        raise InputError(
            f"{flag} must be LOW:HIGH, LOW:HIGH:COUNT or a list such as 1,1.5,2; got {text!r}."
        ) from None
    if ":" not in text:
        return checks.axis(flag, numbers)
    low, high = checks.variances(flag, numbers[:2])
    return np.linspace(
        low, high, checks.count(f"{flag}'s count", [*numbers, count][2], limit=checks.MAX_CELLS)
    )


def load_array(flag: str, path: Path) -> Any:
    """Mapped rather than read, so that a file past the limits is refused at once."""
    try:
        return np.lib.format.open_memmap(path.expanduser(), mode="r")
    except OSError as error:
        raise InputError(f"Cannot read {flag} {str(path)!r}: {error.strerror}. Check the path.") from None
    except (ValueError, EOFError):
        raise InputError(
            f"{flag} {str(path)!r} is not a .npy file of numbers. Write one with numpy.save."
        ) from None
