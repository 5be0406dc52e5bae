"""The LSTM's arithmetic for one frame, shared by the scan and the kernel."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

State = Float[Array, "batch units"]


def cell(gates: list[State], memory: State) -> tuple[State, State]:
    """The output and the next memory, from the input, forget, candidate and output gates."""
    enter, keep, candidate, leave = gates
    memory = jax.nn.sigmoid(keep) * memory + jax.nn.sigmoid(enter) * jnp.tanh(candidate)
    return jax.nn.sigmoid(leave) * jnp.tanh(memory), memory
