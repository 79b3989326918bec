"""Dynamic loss scaling, which keeps float16's small gradients from becoming 0.

It follows PyTorch's ``GradScaler``, but all its decisions are made on the device.
"""

from collections.abc import Sequence

from cysinga import autograd, tensor
from cysinga._engine.observer import unobserved
from cysinga.device import Device
from cysinga.opt._gradients import joint_squares
from cysinga.tensor import Tensor

FIRST_SCALE, LARGEST_SCALE = 2.0**16, 2.0**64
STATE_NAMES = "loss_scale", "steps_since_overflow"
GROWTH_INTERVAL = 2000  # steps without an overflow, after which the scale doubles


class LossScale:
    def __init__(self) -> None:
        with unobserved():
            self.scale = tensor.full((), FIRST_SCALE, tensor.float32)
            self.good_steps = tensor.zeros((), tensor.int64)

    def named_state(self) -> dict[str, Tensor]:
        return dict(zip(STATE_NAMES, (self.scale, self.good_steps), strict=True))

    def on(self, device: Device) -> Tensor:
        """The scale."""
        if self.scale.device is not device:
            with unobserved():
                for value in self.named_state().values():
                    value.to_device(device)
        return self.scale

    def divide(self, gradients: Sequence[Tensor | None]) -> None:
        with autograd.no_grad():
            for gradient in gradients:
                if gradient is not None:
                    gradient /= _on(gradient.device, self.scale)

    def unscale(self, gradients: Sequence[Tensor]) -> Tensor:
        """In place, and adjust the scale. Returns whether the step is to be taken.

        At a scale of 1 it is taken anyway: scaling is then not to blame, and the NaN should show.
        """
        self.divide(gradients)
        with autograd.no_grad():
            is_finite = tensor.isfinite(_on(self.scale.device, joint_squares(gradients)))
            is_taken = is_finite | (self.scale <= 1)
            good_steps = tensor.where(is_finite, self.good_steps + 1, 0)
            grows = good_steps >= GROWTH_INTERVAL
            scale = self.scale * tensor.where(grows, 2.0, tensor.where(is_finite, 1.0, 0.5))
            self.scale[...] = tensor.clip(scale, 1, LARGEST_SCALE)
            self.good_steps[...] = tensor.where(grows, 0, good_steps)
        return is_taken


def _on(device: Device, x: Tensor) -> Tensor:
    return x if x.device is device else x.clone(device)
