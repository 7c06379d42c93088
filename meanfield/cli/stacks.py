"""Networks from command-line flags."""

import math
from typing import Any

import meanfield as mf
from meanfield import checks
from meanfield.architectures import NORMS

_RESIDUAL_FLAGS = {"norm", "dropout", "norm_position", "scale", "out_weight_var"}
_FLAGS = {
    "mlp": {"norm", "dropout"},
    "resnet": _RESIDUAL_FLAGS,
    "transformer": _RESIDUAL_FLAGS | {"heads", "tokens", "mlp_ratio", "causal", "qk_var", "vo_var"},
}
ARCHITECTURE_FLAGS = _FLAGS["transformer"]


def _number(flag: str, text: str, words: dict[str, float | None]) -> float | None:
    if checks.squash(text) in words:
        return words[checks.squash(text)]
    try:
        return float(text)
    except ValueError:
        raise mf.InputError(f"{flag} must be a number or {' or '.join(words)}; got {text!r}.") from None


def build_network(
    act: str,
    arch: str,
    *,
    depth: int,
    width: int,
    weight_var: float | None,
    bias_var: float,
    weights: str,
    **flags: Any,
) -> mf.Network:
    """`flags` holds the architecture's own flags, with None for those not given."""
    arch, depth = (
        checks.choice("--arch", arch, _FLAGS),
        checks.count("--depth", depth, limit=checks.MAX_DEPTH),
    )
    given = {name: value for name, value in flags.items() if value is not None}
    if stray := given.keys() - _FLAGS[arch]:
        fitting = next(name for name, known in _FLAGS.items() if min(stray) in known)
        raise mf.InputError(
            f"--{min(stray).replace('_', '-')} does not apply to --arch {arch}. Add --arch {fitting}."
        )
    if arch == "mlp":
        norm = NORMS[checks.choice("--norm", given.get("norm", "none"), NORMS)]
        drop = (mf.Dropout(given["dropout"]),) if given.get("dropout") else ()
        if weight_var is None:
            weight_var = mf.critical_point(act, bias_var=bias_var).weight_var
        dense = mf.Dense(weight_var=weight_var, bias_var=bias_var, weights=weights)
        return mf.Network([(mf.activation(act), *norm, *drop, dense)] * depth, width=width)
    if "scale" in given:
        given["scale"] = _number(
            "--scale", given["scale"], {"1/sqrt(depth)": 1 / math.sqrt(depth), "1/depth": 1 / depth}
        )
    if "out_weight_var" in given:
        given["out_weight_var"] = _number("--out-weight-var", given["out_weight_var"], {"none": None})
    given |= {"weight_var": 2 if weight_var is None else weight_var, "bias_var": bias_var, "weights": weights}
    if arch == "resnet":
        return mf.resnet(act, depth=depth, width=width, **given)
    return mf.transformer(act, depth=depth, width=width, **{"heads": 4, "tokens": 16, **given})


def classic_stacks(act: str, depth: int, width: int) -> dict[str, mf.Network]:
    """The usual demonstration of vanishing and exploding signals, and of their cures."""
    he = (mf.Dense(weight_var=2), act)
    blocks = {
        "weight std 0.05": (mf.Dense(weight_var=0.05**2 * width), act),
        "weight std 2.5": (mf.Dense(weight_var=2.5**2 * width), act),
        "He": he,
        "He, LayerNorm": (*he, mf.LayerNorm()),
        "He, LayerNorm, skip": mf.Residual(*he, mf.LayerNorm()),
    }
    depth = checks.count("--depth", depth, limit=checks.MAX_DEPTH)
    return {name: mf.Network([block] * depth, width=width) for name, block in blocks.items()}
