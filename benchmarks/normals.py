"""The sampler's speed limit: how fast the device draws float32 normals, with nothing else to do."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from measuring import report, timed

from meanfield.simulation.randomness import Randomness

ROUNDS = 200
GENERATORS = {
    "jax": lambda seed, block, size: jax.random.normal(
        jax.random.fold_in(jax.random.key(seed), block), (size,)
    ),
    "own": lambda seed, block, size: Randomness(jnp.full(2, seed, "uint32"), block, "float32").normal(size),
}


def rate(generator, size, workers):
    """As in the sampler, each worker runs a compiled loop on arrays of its own."""

    @jax.jit
    def run(seed):
        return jax.lax.fori_loop(
            0, ROUNDS, lambda i, total: total + generator(seed, i, size), jnp.zeros(size)
        )

    run(0).block_until_ready()
    with ThreadPoolExecutor(workers) as pool:
        seconds, _ = timed(lambda: list(pool.map(lambda seed: run(seed).block_until_ready(), range(8))))
    return 8 * ROUNDS * size / seconds


if __name__ == "__main__":
    is_cpu = jax.default_backend() == "cpu"
    sizes, workers = ((2**14, 2**17), os.cpu_count()) if is_cpu else ((2**24, 2**27), 2)
    report(**{name: max(rate(each, size, workers) for size in sizes) for name, each in GENERATORS.items()})
