"""Training loops that end in a NaN, and loops that only look as if they would."""

import textwrap
from typing import NamedTuple

SETUP = """\
import torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0)
net, x, y = nn.Linear(4, 3), torch.randn(6, 4), torch.rand(6, 3)
opt = torch.optim.SGD(net.parameters(), lr=0.05)
keep = torch.arange(6)[:, None] > 0
"""
TRAIN = "opt.zero_grad()\nloss.backward()\nopt.step()"
SCALED = "opt.zero_grad()\nscaler.scale(loss).backward()\nscaler.step(opt)\nscaler.update()"
SIGN_DESCENT = """\
net.zero_grad()
loss.backward()
for weight in net.parameters():
    size = weight.grad.abs()
    logged = (size / size).nanmean()
    sign = weight.grad / size  # source
    weight.data -= 0.01 * sign"""
NORMALISED = """\
opt.zero_grad()
loss.backward()
size = net.weight.grad.norm(dim=0)
net.weight.grad /= size  # source
opt.step()"""
SCALER = 'scaler = torch.amp.GradScaler("cpu")'
ROOT = """\
class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, power, value):
        ctx.save_for_backward(value)
        return value**power
    @staticmethod
    def backward(ctx, given):
        return None, given / (2 * ctx.saved_tensors[0].sqrt())"""


class Program(NamedTuple):
    """The lines to name end in `# source` and `# mask`. `repair` is what `advice` says to do."""

    body: str
    says: str = ""
    advice: str = ""
    repair: tuple[str, str] = ("", "")
    before: str = ""
    train: str = TRAIN

    @property
    def text(self):
        loop = textwrap.indent(f"{textwrap.dedent(self.body).strip()}\n{self.train}", "    ")
        return f"{SETUP}{self.before}\nfor step in range(12):\n{loop}"


FAULTY = {
    "a root of zero": Program(
        "size = (net(x) * keep).square().sum(1).sqrt()  # source\nloss = size.mean()",
        "`sqrt` of 0 has an infinite slope",
        "`torch.linalg.vector_norm`",
        (
            "(net(x) * keep).square().sum(1).sqrt()",
            "torch.linalg.vector_norm(net(x) * keep, dim=1)",
        ),
    ),
    "a spread of equal values": Program(
        "loss = (net(x) * keep).var(1).sqrt().mean()  # source",
        "`sqrt` of 0 has an infinite slope",
        "`std`",
        (".var(1).sqrt()", ".std(1)"),
    ),
    "a division that an assignment hides": Program(
        """
        divisor = net(x).sigmoid() * keep
        share = y * keep / divisor  # source
        share[0] = 0  # mask
        loss = share.mean()
        """,
        "`div` of 0 and 0 gives NaN",
        "`divisor = torch.where(kept, divisor, 1.0)`",
        ("share = y", "divisor = torch.where(keep, divisor, 1.0); share = y"),
    ),
    "a logarithm on the side that where drops": Program(
        """
        p = net(x).sigmoid() * keep
        logs = p.log()  # source
        loss = -torch.where(keep, logs, 0.0).mean()  # mask
        """,
        "`log` of 0 gives an infinity",
        "`x = torch.where(kept, x, 1.0)`",
        ("logs = p", "p = torch.where(keep, p, 1.0); logs = p"),
    ),
    "a variance that can be negative": Program(
        "variance = net(x) - 3\nloss = (variance.log() + y / variance).mean()  # source",
        "`log` of -",
        "`F.softplus`",
        ("net(x) - 3", "F.softplus(net(x) - 3)"),
    ),
    "the logarithm of a softmax": Program(
        "logs = (net(x) + torch.tensor([200, 0, 0])).softmax(1).log()  # source\n"
        "loss = -(y * logs).mean()",
        "`log` of 0 gives an infinity",
        "`log_softmax`",
        (".softmax(1).log()", ".log_softmax(1)"),
    ),
    "the entropy of masked logits": Program(
        """
        logits = net(x).masked_fill(torch.eye(6, 3) > 0, float("-inf"))
        p = logits.softmax(1)
        logs = p.log()  # source
        loss = (p * logs).mean()
        """,
        "`log` of 0 gives an infinity",
        "`torch.where(logs.isinf(), 0.0, logs)`",
        ("p.log()", "logits.log_softmax(1); logs = torch.where(logs.isinf(), 0.0, logs)"),
    ),
    "the logarithm of one minus a sigmoid": Program(
        "loss = -(1 - (net(x) + 30).sigmoid()).log().mean()  # source",
        "`log` of 0 gives an infinity",
        "`F.logsigmoid(-x)`",
        ("(1 - (net(x) + 30).sigmoid()).log()", "F.logsigmoid(-(net(x) + 30))"),
    ),
    "an angle at the edge": Program(
        """
        cosine = net(x).tanh() * keep + ~keep
        loss = cosine.acos().mean()  # source
        """,
        "`acos` of 1 has an infinite slope",
        "`x = torch.where(kept, x, 0.0)`",
        ("cosine.acos()", "torch.where(keep, torch.where(keep, cosine, 0.0).acos(), 0.0)"),
    ),
    "a row with no key": Program(
        """
        scores = net(x) + torch.zeros(6, 3).masked_fill(~keep, float("-inf"))
        weights = scores.softmax(1)  # source
        weights = weights.masked_fill(~keep, 0.0)  # mask
        loss = (weights * y).mean()
        """,
        "`softmax` gives NaN",
        "`x = torch.where(kept, x, 0.0)`",
        ("scores.softmax", "torch.where(keep, scores, 0.0).softmax"),
    ),
    "zero times minus infinity": Program(
        """
        logs = net(x).masked_fill(~allowed, float("-inf")).log_softmax(1)
        terms = logs.exp() * logs  # source
        loss = terms.nan_to_num().sum()  # mask
        """,
        "`mul` of 0 and -inf gives NaN",
        "`infinite_factor = torch.where(kept, infinite_factor, 0.0)`",
        ("* logs ", "* torch.where(allowed, logs, 0.0) "),
        before="allowed = torch.tensor([True, True, False])",
    ),
    "missing targets": Program(
        """
        errors = (net(x) - y).square()  # source
        loss = errors[1:].mean()  # mask
        """,
        "a NaN in the data enters the graph at `sub`",
        "`data = data.nan_to_num()`",
        ("errors = (", "y = y.nan_to_num(); errors = ("),
        before="y[0] = torch.nan",
    ),
    "a mean over nothing": Program(
        """
        chosen = net(x)[: 5 - step % 6].square()
        loss = chosen.mean()  # source
        """,
        "`mean` over no elements gives NaN",
        "`x.sum() / max(x.numel(), 1)`",
        ("chosen.mean()", "chosen.sum() / max(chosen.numel(), 1)"),
    ),
    "a rate that is too high": Program(
        "loss = F.mse_loss(net(x), y)  # source",
        "`mse_loss` gives an infinity",
        "Lower the learning rate",
        ("1e4", "0.05"),
        before="opt = torch.optim.SGD(net.parameters(), lr=1e4)",
    ),
    "a large exponent": Program(
        "loss = (net(x) + 100).exp().sum(1).log().mean()  # source",
        "gives an infinity",
        "`logsumexp`",
        (".exp().sum(1).log()", ".logsumexp(1)"),
    ),
    "a step in float16": Program(
        "loss = net(x.to(net.bias.dtype)).square().mean() * 1e-3",
        "the step itself made",
        "Keep the parameters in float32",
        ("net.half()", "net"),
        before="opt = torch.optim.Adam(net.half().parameters())",
        train=f"{TRAIN}  # source",
    ),
    "a custom backward": Program(
        "loss = Root.apply(0.5, net(x).square() * keep).mean()  # source",
        "the backward of `Root` gives",
        "Keep this op's inputs",
        ("* keep)", "* keep + ~keep)"),
        before=ROOT,
    ),
    "a derivative in the loss": Program(
        """
        point = (x * keep).requires_grad_()
        field = net(point.square().sqrt()).tanh()  # source
        (slope,) = torch.autograd.grad(field.sum(), point, create_graph=True)
        loss = slope.square().mean()
        """,
        "`sqrt` of 0 has an infinite slope",
        "Guard both sides",
        (
            "point.square().sqrt()",
            "torch.where(keep, torch.where(keep, point.square(), 1.0).sqrt(), 0)",
        ),
    ),
    "a second derivative": Program(
        """
        point = (x.abs() * keep).requires_grad_()
        field = net(point**1.5).tanh()  # source
        (slope,) = torch.autograd.grad(field.sum(), point, create_graph=True)
        (bend,) = torch.autograd.grad(slope.sum(), point, create_graph=True)
        loss = bend.square().mean()
        """,
        "the backward of `pow` gives",
        "Guard both sides",
        ("point**1.5", "torch.where(keep, torch.where(keep, point, 1.0) ** 1.5, 0)"),
    ),
    "a division in an update by hand": Program(
        "loss = net(x * torch.tensor([0, 1, 1, 1])).square().mean()",
        "`div` of 0 and 0 gives NaN",
        "`kept = divisor != 0`",
        ("/ size ", "/ torch.where(size != 0, size, 1.0) "),
        train=SIGN_DESCENT,
    ),
    "a gradient of zero that is normalised": Program(
        "loss = net(x * torch.tensor([0, 1, 1, 1])).square().mean()",
        "`div` gives NaN",
        "`kept = divisor != 0`",
        ("/= size ", "/= torch.where(size != 0, size, 1.0) "),
        train=NORMALISED,
    ),
    "an update by hand": Program(
        "loss = (net(x) * keep).var(1).sqrt().mean()  # source",
        "`sqrt` of 0 has an infinite slope",
        "`std`",
        (".var(1).sqrt()", ".std(1)"),
        train="net.zero_grad()\nloss.backward()\nfor p in net.parameters(): p.data -= p.grad / 20",
    ),
    "a scaler that skips every step": Program(
        "loss = (net(x) * keep).var(1).sqrt().mean()  # source",
        "keeps skipping the step",
        "`std`",
        (".var(1).sqrt()", ".std(1)"),
        before=SCALER,
        train=SCALED,
    ),
}

HEALTHY = {
    "minus infinity in a mask": Program(
        'loss = (net(x).masked_fill(torch.eye(6, 3) > 0, float("-inf")).softmax(1) * y).mean()'
    ),
    "a slope that relu drops": Program("loss = net(x).relu().sqrt().mean()"),
    "a hook that cleans": Program(
        "out = net(x)\nout.register_hook(torch.nan_to_num)\nloss = (out - y).square().nanmean()",
        before="y[0] = torch.nan",
    ),
    "both sides guarded": Program(
        "loss = torch.where(keep, torch.where(keep, net(x).square() * keep, 1).sqrt(), 0).mean()"
    ),
    "gradients that are cleaned before the step": Program(
        "loss = (net(x) * keep).var(1).sqrt().mean()",
        train=TRAIN.replace(
            "opt.step", "for p in net.parameters(): p.grad.nan_to_num_()\nopt.step"
        ),
    ),
    "a batch that is skipped": Program(
        "loss = net(x)[: 5 - step % 6].square().mean()\nif not loss.isfinite(): continue"
    ),
    "a scaler that backs off": Program(
        'with torch.autocast("cpu", torch.float16): loss = F.mse_loss(net(x), 20 * y)',
        before=SCALER,
        train=SCALED,
    ),
    "minus infinity in a parameter": Program(
        "loss = (net(x).softmax(1) * y).mean()", before='net.bias.data[0] = float("-inf")'
    ),
}
