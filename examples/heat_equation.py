"""A physics-informed network: it learns u(x, t) from the heat equation u_t = D u_xx, and from no solved values.

python examples/heat_equation.py
"""

import numpy as np

from ferrule import nn, ops, train

DIFFUSIVITY = 0.1
layers = nn.Sequential(nn.Dense(32, nn.tanh), nn.Dense(32, nn.tanh), nn.Dense(1))


def temperature(x, t):
    # Whatever the layers give, this starts as a half sine and stays zero at both ends of the rod.
    return ops.sin(x * np.pi) + t * x * (1 - x) * layers(nn.concat([x, t]))


def residual(x, t):
    u = temperature(x, t)
    return nn.derivative(u, t) - DIFFUSIVITY * nn.derivative(nn.derivative(u, x), x)


def main() -> None:
    x, t = np.random.default_rng(0).random((2, 4096, 1))
    optimizer = train.Adam(train.ExponentialDecay(1e-2, rate=1e-3))
    history = train.fit(
        residual, (x, t), loss=lambda r: r * r, optimizer=optimizer, batch_size=64, epochs=60, progress=False
    )

    x, t = (axis.reshape(-1, 1) for axis in np.meshgrid(np.linspace(0, 1, 41), np.linspace(0, 1, 41)))
    exact = np.sin(np.pi * x) * np.exp(-DIFFUSIVITY * np.pi**2 * t)
    error = np.abs(train.predict(temperature, (x, t)) - exact).max()
    print(f"mean squared residual {history['loss'][-1]:.1e}; largest error against the exact solution {error:.1e}")


if __name__ == "__main__":
    main()
