"""The dynamic loss scale."""

from maingrad.optim.scaler import LossScaler


def test_the_scale_grows_backs_off_and_stops_at_its_floor():
    scaler, scales = LossScaler(scale=4, floor=2, growth_interval=2, hysteresis=2), []
    for overflow in (0, 0, 1, 0, 1, 1, 1, 1, 1, 1):
        scaler.update(overflow=bool(overflow))
        scales.append(scaler.scale)
    assert (scales, scaler.hopeless_steps) == ([4, 8, 8, 8, 8, 4, 4, 2, 2, 2], 2)
