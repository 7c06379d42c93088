"""Networks a second against Neural Tangents, and memory: tanh, width 1024, depth 50, two inputs."""

import sys

from measuring import measure, peer_python, print_machine, report, show, timed

import meanfield as mf

NETWORK = mf.mlp("tanh", depth=50, width=1024, weight_var=1.5, bias_var=0.05)


def sample(draws, gradients):
    """The whole call is timed, from arguments to NumPy results. Compilation is counted apart."""
    first, _ = timed(lambda: mf.simulate(NETWORK, draws=draws // 4, gradients=gradients))
    seconds, samples = timed(lambda: mf.simulate(NETWORK, draws=draws, gradients=gradients, seed=1))
    report(rate=draws / seconds, setup=first - seconds / 4, q=samples.q[:, -1].mean(), device=samples.device)


def many():
    seconds, samples = timed(lambda: mf.simulate(NETWORK, draws=100_000))
    report(seconds=seconds, q=samples.q[:, -1].mean())


def accelerator():
    import jax

    if jax.default_backend() == "cpu":
        report(rate=None)
    else:
        sample(1_000_000, gradients=False)


JOBS = {
    "forward": lambda: sample(16_384, gradients=False),
    "gradients": lambda: sample(8192, gradients=True),
    "many": many,
    "accelerator": accelerator,
}


def show_limit(rate, on_cpu):
    normals = measure("normals.py", "", on_cpu=on_cpu)
    show("Normals alone, by jax.random", normals["jax"] / 1e6, "million/s")
    show("Normals alone, by the sampler's generator", normals["own"] / 1e6, "million/s")
    limit = max(normals["jax"], normals["own"]) / (2 * NETWORK.width * (NETWORK.depth + 1))
    show("  the limit, at two for each unit and layer", limit, "networks/s")
    show("  forward sampling reaches", 100 * rate / limit, "%")


def main():
    python = peer_python(__doc__)
    print_machine()
    forward, gradients = (measure("sampling.py", job) for job in ("forward", "gradients"))
    show("Forward", forward["rate"], "networks/s")
    show("With gradients", gradients["rate"], "networks/s")
    show("Importing JAX and compiling, with gradients", gradients["setup"], "s")
    show_limit(forward["rate"], on_cpu=True)
    if python:
        peer = measure("peer.py", "sampling", python=python)
        show("Neural Tangents, forward", peer["rate"], "networks/s")
        show("Forward, over Neural Tangents", forward["rate"] / peer["rate"], "times", at_least=500)
        show("With gradients, over Neural Tangents", gradients["rate"] / peer["rate"], "times", at_least=100)
        print(f"The last layer's q: {forward['q']:.3f} here, {peer['q']:.3f} in Neural Tangents")
    large = measure("sampling.py", "many")
    show("100,000 draws with gradients", large["seconds"], "s")
    show("  peak memory", large["peak_gb"], "GB", under=2)
    fast = measure("sampling.py", "accelerator", on_cpu=False)
    if fast["rate"] is None:
        print("JAX has no accelerator here, so none was measured.")
    else:
        show(f"Forward on {fast['device']}", fast["rate"], "networks/s", at_least=1_000_000)
        show_limit(fast["rate"], on_cpu=False)


if __name__ == "__main__":
    JOBS.get(sys.argv[-1], main)()
