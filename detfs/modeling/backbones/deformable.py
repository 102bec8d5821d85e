"""The deformable convolution of `network.deformable`."""

from torch import Tensor, nn
from torchvision.ops import DeformConv2d

OFFSET_GROUPS = 4


class DeformableConv(DeformConv2d):  # type: ignore[misc]
    """A deformable convolution (Dai et al. 2017) that initially equals the 3x3 `convolution`."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        channels, stride = convolution.in_channels, convolution.stride[0]
        super().__init__(
            channels, convolution.out_channels, 3, stride, 1, groups=convolution.groups, bias=False
        )
        self.weight = convolution.weight
        self.offset = nn.Conv2d(channels, OFFSET_GROUPS * 2 * 3 * 3, 3, stride, 1)
        for parameter in self.offset.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = super().forward(input, self.offset(input))
        return output
