import numpy as np
import pytest
from gymnasium import spaces

from sb3_ac_family import FourierBasis, TileCoding

SQUARE = spaces.Box(np.float32([0, -4]), np.float32([1, 4]))


def test_one_tile_is_on_in_each_tiling_and_overlap_falls_with_distance():
    coding = TileCoding(SQUARE, n_tilings=8, n_tiles=4)
    features = coding.features(np.array([[0.01, 0], [0.01 + 1 / 8, 0], [0.01 + 1 / 4, 0], [1, 4], [9, 9], [0, -4]]))
    assert (features.reshape(6, 8, 25).sum(2) == 1).all()
    assert (features[:3] @ features[0]).tolist() == [8, 4, 0]
    assert (features[3] == features[4]).all()


def test_fourier_features():
    features = FourierBasis(SQUARE, order=1).features(np.array([[0.25, 0.0]]))
    np.testing.assert_allclose(features[0], np.cos(np.pi * np.array([0, 0.5, 0.25, 0.75])), atol=1e-7)


@pytest.mark.parametrize("basis", [TileCoding, FourierBasis])
def test_refusals(basis):
    unbounded = spaces.Box(-np.inf, np.inf, (2,))
    with pytest.raises(ValueError, match="low= and high="):
        basis(unbounded)
    assert basis(unbounded, low=-1, high=[1, 2]).features_dim > 0
    with pytest.raises(ValueError, match="limit is 1,000,000"):
        basis(spaces.Box(0, 1, (40,)))
    with pytest.raises(ValueError, match="Discrete"):
        basis(spaces.Discrete(3))
