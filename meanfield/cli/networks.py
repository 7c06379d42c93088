"""The commands about a whole network."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from typer import Option

import meanfield as mf
from meanfield.checks import squash
from meanfield.cli.options import Device, Dtype, Figure, Json, Seed, emit, load_array
from meanfield.cli.stacks import Count, NetworkFlags, Number, takes_network
from meanfield.results import format_log, format_table
from meanfield.saving import FIGURE_SUFFIXES, check_output, save_figure

if TYPE_CHECKING:
    from meanfield.comparison import Comparison


def _amplitude_table(comparisons: dict[str, "Comparison"]) -> str:
    rows = [["amplitudes", "output, theory", "median [5%, 95%]", "gradient, theory", "median [5%, 95%]", ""]]
    for name, comparison in comparisons.items():
        rows.append([name])
        for quantity, layer in (("q", -1), ("grad_gain", 0)):
            logs = {key: values[layer] / 2 for key, values in comparison.matches[quantity]._logs.items()}
            median, low, high = (format_log(logs[key], 3) for key in ("median", "low", "high"))
            rows[-1] += [format_log(logs["theory"], 4), f"{median} [{low}, {high}]"]
        rows[-1].append("agrees" if comparison.agrees else "DIFFERS")
    return format_table(rows)


@takes_network
def compare(
    flags: NetworkFlags,
    classic: Annotated[bool, Option("--classic", help="Five classic stacks, of width 64.")] = False,
    q0: Annotated[Number, Option(help="The variance at layer 0; 1 by default.")] = None,
    c0: Annotated[Number, Option(help="The cosine between the two examples; 0.5 by default.")] = None,
    one_minus_c0: Annotated[Number, Option(help="1 - c0, for examples that are nearly the same.")] = None,
    token_c0: Annotated[Number, Option(help="The cosine between tokens; 0 by default.")] = None,
    inputs: Annotated[Path | None, Option(help="Data: a .npy of [examples, (tokens,) features].")] = None,
    draws: Annotated[Count, Option(help="Networks to sample; 2000 by default, or 32 where slow.")] = None,
    seed: Seed = 0,
    gradients: Annotated[bool, Option(help="Run the backward pass.")] = True,
    method: Annotated[str, Option(help="auto, weight_free or weights.")] = "auto",
    dtype: Dtype = "float32",
    device: Device = None,
    output: Figure = None,
    as_json: Json = False,
) -> None:
    """Hold the theory against sampled finite networks, layer by layer."""
    output = output and check_output(output, FIGURE_SUFFIXES)
    data = load_array("--inputs", inputs) if inputs else None
    start: dict[str, Any] = {
        "q0": q0,
        "c0": c0,
        "one_minus_c0": one_minus_c0,
        "token_c0": token_c0,
        "inputs": data,
    }
    if classic:
        if not gradients:
            raise mf.InputError("--classic shows gradients. Drop --no-gradients.")
        nets = flags.classic_stacks()
        if all(value is None for value in start.values()):
            start["inputs"] = np.ones((1, 1))  # a single Gaussian input, so that no mean narrows the spread
    else:
        if data is not None and data.ndim == 3 and flags.architecture == "transformer" and not flags.tokens:
            flags = dataclasses.replace(flags, tokens=data.shape[1])
        net = flags.build()
        nets = {flags.title(net): net}
    if draws is None:
        is_slow = inputs or flags.architecture == "transformer" or squash(method) == "weights"
        draws = 32 if is_slow or squash(flags.weights) not in ("gaussian", "orthogonal") else 2000
    options: dict[str, Any] = {
        "seed": seed,
        "gradients": gradients,
        "method": method,
        "dtype": dtype,
        "device": device,
    }
    results = {
        name: mf.compare(net, **start, **options, draws=draws, progress=True) for name, net in nets.items()
    }
    if output:
        from meanfield.plots.layers import comparison_figure

        save_figure(comparison_figure(results), output)
    if classic:
        record, text = (
            {"stacks": {name: result.to_dict() for name, result in results.items()}},
            _amplitude_table(results),
        )
    else:
        [(title, result)] = results.items()
        record, text = result.to_dict(), f"{title}\n{result!r}"
    emit(record, text + (f"\nWrote {output}" if output else ""), as_json)


COMMANDS = (compare,)
