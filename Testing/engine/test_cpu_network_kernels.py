"""The Winograd convolution and the fused normalisation, against torch's own kernels."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from pca_synth.networks import convolution, renorm
from pca_synth.networks.convolution import Convolution2d, Convolution3d
from pca_synth.networks.renorm import BatchNorm, BatchRenorm
from pca_synth.training import thread_tuning


@pytest.fixture(params=[1, 3], autouse=True)
def thread_count(request):
    previous_count, set_thread_count = torch.get_num_threads(), torch.set_num_threads
    set_thread_count(request.param)
    yield
    set_thread_count(previous_count)


def compute_outputs_and_gradients(function, module, *inputs):
    outputs = function(module, *inputs)
    gradient = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
    return [outputs, *torch.autograd.grad(outputs, [*inputs, *module.parameters()], gradient), *module.buffers()]


def assert_all_close(actual, expected):
    for first, second in zip(actual, expected, strict=True):
        torch.testing.assert_close(first, second, rtol=0, atol=2e-4 * second.abs().max().item())


@pytest.mark.parametrize("seed", range(12))
def test_convolution_and_its_gradients_equal_torchs_for_any_shape(seed):
    rng, (layer_class, rank) = np.random.default_rng(seed), [(Convolution2d, 2), (Convolution3d, 3)][seed % 2]
    torch.manual_seed(seed)
    kernel, shape = 1 if seed < 2 else 3, rng.choice([1, 2, 4, 5, 8, 13, 18], rank)
    input_channels = 1 if seed == 3 else int(rng.choice([16, 48]))
    layer = layer_class(input_channels, int(rng.choice([3, 16, 32])), kernel, padding=kernel // 2)
    features = torch.randn(int(rng.integers(1, 4)), layer.in_channels, *shape, requires_grad=True)
    assert convolution._choose_cpu_kernel(layer, features)
    assert_all_close(
        compute_outputs_and_gradients(layer_class.forward, layer, features),
        compute_outputs_and_gradients(layer_class.__base__.forward, layer, features),
    )


@pytest.mark.parametrize("norm_class", [BatchNorm, BatchRenorm])
@pytest.mark.parametrize("residual_channels", [0, 1, 24])
@pytest.mark.parametrize("shape", [(8, 10, 12), (3, 5)])
def test_fused_normalisation_equals_torchs(norm_class, residual_channels, shape, monkeypatch):
    torch.manual_seed(0)
    fused = norm_class(24)
    fused.r_max, fused.d_max = 2.0, 1.0
    for tensor in fused.state_dict().values():
        tensor.uniform_(0.5, 1.5)
    reference = deepcopy(fused)
    inputs = [(torch.randn(3, count, *shape) * 2 + 1).requires_grad_() for count in (24, residual_channels) if count]

    def apply_norm(norm, features, *residual):
        return norm.normalise_and_activate(features, nn.ReLU(), *residual)

    def train_and_evaluate(norm):
        results = compute_outputs_and_gradients(apply_norm, norm, *inputs)
        with torch.no_grad():
            return [*results, apply_norm(norm.eval(), *inputs)]

    actual = train_and_evaluate(fused)
    monkeypatch.setattr(renorm, "suits_cpu_kernels", lambda _: False)
    assert_all_close(actual, train_and_evaluate(reference))


def test_threads_are_halved_only_while_that_is_faster(monkeypatch):
    counts, clock = [4], [0.0]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(thread_tuning, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    tuner = thread_tuning.ThreadTuner(is_enabled=True)
    for seconds_by_count, expected in [
        ({4: 1, 2: 1.5}, 4),
        ({4: 3, 2: 1.5}, 2),
        ({4: 1, 2: 1.5}, 4),
        ({4: 2, 2: 1}, 2),
    ]:
        for _ in range(thread_tuning.STEPS_PER_CYCLE):
            with tuner.time_step():
                clock[0] += seconds_by_count[counts[-1]]
        assert counts[-1] == expected
    tuner.close()
    assert counts[-1] == 4
