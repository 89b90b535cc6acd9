"""The definitions, written literally and differentiated by autograd. They share no code with the package."""

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
HALF_TOLERANCES = {torch.bfloat16: (2e-2, 2e-2), torch.float16: (3e-3, 3e-3), torch.complex32: (3e-3, 3e-3)}
TOLERANCES = {torch.float32: (1e-5, 1e-4), torch.float64: (1e-12, 1e-10), **HALF_TOLERANCES}
PROJECTION_TOLERANCES = TOLERANCES | {
    torch.float32: (1e-4, 1e-3),
    torch.complex64: (1e-4, 1e-3),
    torch.complex128: (1e-12, 1e-10),
}


def spectral_filter(x, mask, dim=(-2, -1), gain=False, modes=None):
    dim, modes = ([value] if isinstance(value, int) else value for value in (dim, modes))
    mask = mask if gain or mask.is_complex() else torch.complex(mask[..., 0], mask[..., 1])
    spectrum = torch.fft.rfftn(x, dim=dim)
    for axis, count in zip(dim, modes, strict=True) if modes else ():
        frequencies = torch.arange(count) if axis == dim[-1] else torch.fft.fftfreq(count, 1 / count).round().long()
        axis, shape = axis % x.ndim - x.ndim, list(mask.shape)
        shape[axis] = spectrum.shape[axis]
        mask = mask.new_zeros(shape).index_add(axis, frequencies % shape[axis], mask)
    return torch.fft.irfftn(spectrum * mask, s=[x.shape[d] for d in dim], dim=dim)


def low_rank_project(x, rank):
    u, s, vh = torch.linalg.svd(x, full_matrices=False)
    return (u[..., :rank] * s[..., None, :rank]) @ vh[..., :rank, :]


def low_rank_enhance(x, down, up, rank, spectral=True, prefix=0):
    tokens = x[..., prefix:, :]
    if spectral:
        spectrum = low_rank_project(torch.fft.rfft2(tokens, norm="ortho") @ (down + 0j), rank) @ (up + 0j)
        out = torch.fft.irfft2(spectrum, tokens.shape[-2:], norm="ortho")
    else:
        out = low_rank_project(tokens @ down, rank) @ up
    return torch.cat([0 * x[..., :prefix, :], out], -2)


def adaptive_filter(x, down, up, mask, rank, spectral=True, prefix=0):
    tokens = x[..., prefix:, :]
    if mask.ndim == 3:
        filtered = spectral_filter(tokens, mask)
    else:
        filtered = spectral_filter(tokens.unflatten(-2, (len(mask), -1)), mask, (-3, -2)).flatten(-3, -2)
    return torch.cat([x[..., :prefix, :], filtered], -2) + low_rank_enhance(x, down, up, rank, spectral, prefix)


def bilinear_pool(a, b, eps=1e-6, sign_root=False):
    a, b = a.reshape(*a.shape[:2], -1), b.reshape(*b.shape[:2], -1)
    m = (a @ b.mT / a.shape[2]).flatten(1)
    y = m.sign() * (m.abs() + eps).sqrt() if sign_root else m / (m.abs() + eps).sqrt()
    return y / y.norm(dim=1, keepdim=True)


def bilinear_classify(a, b, weight, bias=None, eps=1e-6, sign_root=False):
    return torch.nn.functional.linear(bilinear_pool(a, b, eps, sign_root), weight, bias)


def convolution(x, weight):
    (height, width), padded = x.shape[1:3], torch.nn.functional.pad(x, (0, 0, 1, 1, 1, 1))
    return sum(padded[:, i : i + height, j : j + width] @ weight[:, i, j].T for i in range(3) for j in range(3))


def clipped(results, images):
    with_ends = torch.cat([images.flatten(1), images.new_tensor([0, 1]).expand(len(images), 2)], 1)
    return results.clamp(*(end.values.view(-1, 1, 1, 1) for end in (with_ends.min(1), with_ends.max(1))))


def amplitude_mix(images, others, partners, weight, radius=None):
    own, other = torch.fft.fft2(images), torch.fft.fft2(others[partners % len(others)])
    mixed = torch.polar(own.abs().lerp(other.abs(), weight.view(-1, 1, 1, 1)), own.angle())
    if radius is not None:
        u, v = (torch.fft.fftfreq(n, 1 / n).round().abs() <= radius for n in images.shape[-2:])
        mixed = torch.where(u[:, None] & v, mixed, own)
    return clipped(torch.fft.ifft2(mixed).real, images)


def frequency_noise(images, factor, shift, radius):
    """One frequency and its mirror image at a time."""
    spectrum, (height, width) = torch.fft.fft2(images), images.shape[-2:]
    result = spectrum.clone()
    for v in range(width // 2 + 1):
        for u in range(height if 2 * v % width else height // 2 + 1):
            z, a, b = spectrum[..., u, v], factor[:, None, u, v], shift[:, None, u, v]
            if min(u, height - u) <= radius and v <= radius:
                z = (a * z.abs() + b) * (1j * z.angle()).exp()
            elif 2 * u % height or 2 * v % width:
                z = z.abs() * (1j * (a * z.angle() + b)).exp()
            result[..., -u, -v], result[..., u, v] = z.conj(), z
    return clipped(torch.fft.ifft2(result).real, images)


def with_spectrum(batch, m, values, dtype=torch.float32):
    """Random matrices [batch, m, len(values)] with these singular values."""
    kind = torch.complex128 if dtype.is_complex else torch.float64
    n = len(values)
    u, v = (torch.linalg.qr(torch.randn(batch, rows, n, dtype=kind)).Q for rows in (m, n))
    return ((u * torch.as_tensor(values, dtype=torch.float64)) @ v.mH).to(dtype)


def with_gap(batch, m, n, rank, dtype=torch.float32):
    values = torch.linspace(2, 1, min(m, n))
    values[rank:] *= 0.7
    x = with_spectrum(batch, max(m, n), values, dtype)
    return x if m >= n else x.mT.contiguous()


def wide(x):
    return x.detach().cpu().to(torch.complex128 if x.is_complex() else torch.float64)


def error(result, expected):
    assert result.shape == expected.shape
    scale = wide(expected).abs().max().clamp_min(1e-300)  # so that no square overflows
    return (((wide(result) - wide(expected)) / scale).norm() / (wide(expected) / scale).norm().clamp_min(1e-300)).item()


def assert_matches(op, oracle, inputs, device="cpu", tolerances=TOLERANCES, grad=None, **options):
    """The output and every gradient, against the oracle in float64 on the same rounded inputs."""
    leaves = [x.to(device).detach().requires_grad_() for x in inputs]
    exact = [wide(x).requires_grad_() for x in inputs]
    out, expected = op(*leaves, **options), oracle(*exact, **options)
    assert out.dtype == inputs[0].dtype
    grad = torch.randn_like(expected).to(out.dtype) if grad is None else grad
    output_limit, gradient_limit = tolerances[out.dtype]
    assert error(out, expected) <= output_limit
    grads = zip(
        torch.autograd.grad(out, leaves, grad.to(device)), torch.autograd.grad(expected, exact, wide(grad)), strict=True
    )
    for leaf, (result, wanted) in zip(leaves, grads, strict=True):
        assert result.dtype == leaf.dtype
        assert error(result, wanted) <= gradient_limit
