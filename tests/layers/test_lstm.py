import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsocial.layers.lstm import LSTM


def test_values_and_gradients_equal_pytorchs():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs, lengths = torch.nn.LSTM(3, 4, batch_first=True), np.array([6, 2, 0])
    x, probe = torch.randn(3, 6, 3, requires_grad=True), torch.randn(3, 6, 4)
    mask = np.arange(6) < lengths[:, None]
    expected = theirs(x)[0] * torch.tensor(mask[..., None])
    (expected * probe).sum().backward()

    def as_ours(read, bias):
        inputs = {"kernel": read(theirs.weight_ih_l0).T, "bias": bias}
        tree = {"input": inputs, "recurrent": read(theirs.weight_hh_l0).T}
        return jax.tree.map(lambda tensor: tensor.detach().numpy(), tree)

    def total(params, x):
        out = LSTM(4).apply({"params": params}, x, jnp.asarray(mask))
        return (out * probe.numpy()).sum(), out

    params = as_ours(lambda weight: weight, theirs.bias_ih_l0 + theirs.bias_hh_l0)
    padded = np.where(mask[..., None], x.detach(), np.nan)
    ours = jax.jit(jax.grad(total, (0, 1), has_aux=True))(params, padded)
    gradients = as_ours(lambda weight: weight.grad, theirs.bias_ih_l0.grad), x.grad.numpy()
    truth = gradients, expected.detach().numpy()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, truth)
