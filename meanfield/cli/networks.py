"""The commands about a whole network."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

import meanfield as mf
from meanfield.cli.options import BiasVar, Figure, Json, Seed, emit, load_array
from meanfield.cli.stacks import ARCHITECTURE_FLAGS, build_network, classic_stacks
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


def compare(
    context: Context,
    act: Annotated[str, Argument(metavar="[ACTIVATION]", help="A name, or a formula in x.")] = "relu",
    arch: Annotated[str, Option(help="mlp, resnet or transformer.")] = "mlp",
    classic: Annotated[
        bool, Option("--classic", help="Five classic stacks: two bad scales, He, LayerNorm, a skip.")
    ] = False,
    depth: Annotated[int, Option(help="The number of blocks.")] = 30,
    width: Annotated[int | None, Option(help="256 by default; 64 with --classic.")] = None,
    weight_var: Annotated[
        float | None, Option(help="By default the critical one for an mlp, and otherwise 2.")
    ] = None,
    bias_var: BiasVar = 0,
    weights: Annotated[
        str, Option(help="gaussian, orthogonal, uniform, truncated_normal or rademacher.")
    ] = "gaussian",
    norm: Annotated[
        str | None, Option(help="layer, rms or none. By default none for an mlp, and otherwise layer.")
    ] = None,
    norm_position: Annotated[str | None, Option(help="pre (the default) or post.")] = None,
    scale: Annotated[
        str | None, Option(help="The branch's amplitude: a number, '1/sqrt(depth)' or '1/depth'.")
    ] = None,
    out_weight_var: Annotated[
        str | None, Option(help="Of the branch's last dense layer (1), or none to omit it.")
    ] = None,
    dropout: Annotated[float | None, Option(help="The fraction of units dropped.")] = None,
    heads: Annotated[int | None, Option(help="4 by default.")] = None,
    tokens: Annotated[
        int | None, Option(help="The sequence length; 16 by default, or that of --inputs.")
    ] = None,
    mlp_ratio: Annotated[
        float | None, Option(help="The MLP's hidden width over the width; 4 by default.")
    ] = None,
    causal: Annotated[bool | None, Option("--causal", help="Mask later tokens.")] = None,
    qk_var: Annotated[
        float | None, Option(help="The query and key weight variances' product; 1 by default.")
    ] = None,
    vo_var: Annotated[
        float | None, Option(help="The value and output weight variances' product; 1 by default.")
    ] = None,
    q0: Annotated[float | None, Option(help="The variance at layer 0; 1 by default.")] = None,
    c0: Annotated[float | None, Option(help="The cosine between the two examples; 0.5 by default.")] = None,
    one_minus_c0: Annotated[
        float | None, Option(help="1 - c0, for examples that are nearly the same.")
    ] = None,
    token_c0: Annotated[float | None, Option(help="The cosine between tokens; 0 by default.")] = None,
    inputs: Annotated[
        Path | None, Option(help="Data instead: a .npy of [examples, (tokens,) features].")
    ] = None,
    draws: Annotated[
        int | None, Option(help="Networks to sample; 2000 by default, or 32 with explicit weights.")
    ] = None,
    seed: Seed = 0,
    gradients: Annotated[bool, Option(help="Run the backward pass.")] = True,
    method: Annotated[str, Option(help="auto, weight_free or weights.")] = "auto",
    dtype: Annotated[str, Option(help="float32 or float64.")] = "float32",
    device: Annotated[str | None, Option(help="Such as cpu or gpu:1; JAX's default otherwise.")] = None,
    output: Figure = None,
    as_json: Json = False,
) -> None:
    """Hold the theory against sampled finite networks, layer by layer."""
    output = output and check_output(output, FIGURE_SUFFIXES)
    flags = {name: context.params[name] for name in ARCHITECTURE_FLAGS}
    data = inputs and load_array("--inputs", inputs)
    if classic:
        is_changed = (arch, weight_var, bias_var, weights, gradients) != ("mlp", None, 0, "gaussian", True)
        if is_changed or any(value is not None for value in flags.values()):
            raise mf.InputError(
                "--classic fixes the layers and needs gradients. Drop the flags that describe them."
            )
        nets = classic_stacks(act, depth, 64 if width is None else width)
    else:
        if data is not None and data.ndim == 3 and tokens is None and arch.lower() == "transformer":
            flags["tokens"] = data.shape[1]
        sizes: dict[str, Any] = {"depth": depth, "width": 256 if width is None else width}
        net = build_network(
            act, arch, **sizes, weight_var=weight_var, bias_var=bias_var, weights=weights, **flags
        )
        nets = {f"{mf.activation(act)} {arch.lower()}, depth {depth}, width {net.width}": net}
    if draws is None:
        is_quick = flags["tokens"] is None and arch.lower() != "transformer" and method.lower() != "weights"
        draws = 2000 if is_quick and data is None and weights.lower() in ("gaussian", "orthogonal") else 32
    names = ("q0", "c0", "one_minus_c0", "token_c0", "seed", "gradients", "method", "dtype", "device")
    settings = {name: context.params[name] for name in names}
    results = {
        name: mf.compare(net, **settings, inputs=data, draws=draws, progress=True)
        for name, net in nets.items()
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
