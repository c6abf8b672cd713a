"""Programs that use torch."""

import torch

import aiopool
from tests.differential.runner import main
from tests.differential.table import Items, Ranges, program


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)
        torch.nn.init.constant_(self.layer.weight, 0.5)
        torch.nn.init.constant_(self.layer.bias, 0.25)
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x):
        return self.layer(x).relu() * self.scale


def fill(start, stop, out):
    out[start:stop] = torch.arange(start, stop)


@program
def tensors_of_each_kind():
    square = torch.arange(9.0).reshape(3, 3)
    tensors = [square.T, square.bfloat16(), square.to_sparse(), torch.nn.Parameter(square), (square * 1j).conj()]
    return Items(lambda tensor: tensor, tensors)


@program
def inference():
    net = Net().eval()

    @torch.no_grad()
    def predict(x):
        return net(x), net.training

    return Items(predict, [torch.ones(2, 3), torch.zeros(1, 3)])


@program
def gradients():
    def differentiate(net):
        net(torch.ones(3)).sum().backward()
        return net.layer.weight.grad, dict(net.state_dict())

    return Items(differentiate, [Net(), Net()])


@program
def tensor_over_a_shared_array():
    out = torch.from_numpy(aiopool.zeros(20))
    return Ranges(fill, 20, (out,), written=lambda: out)


@program
def ordinary_tensor_as_an_output():
    out = torch.zeros(20)
    return Ranges(fill, 20, (out,), written=lambda: out, refused="aiopool.share")


@program
def draws_from_a_common_generator():
    generator = torch.Generator().manual_seed(0)
    return Items(lambda _: len(torch.rand(2, generator=generator)), refused="aiopool.rng()")


if __name__ == "__main__":
    main()
