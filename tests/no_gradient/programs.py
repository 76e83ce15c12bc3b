"""Training loops with one line to blame, which ends in `# cut`, and loops that are healthy."""

SETUP = """
import copy, math
import numpy as np
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
body, head = nn.Linear(3, 4), nn.Linear(4, 2)
scale = nn.Parameter(torch.tensor(0.5))
x, y, labels = torch.randn(6, 3), torch.randn(6, 2), torch.randint(2, (6,))
opt = torch.optim.SGD([*body.parameters(), *head.parameters(), scale], lr=0.1)
def train(loss_of, steps=4):
    for step in range(steps):
        opt.zero_grad()
        loss_of().backward()
        opt.step()
"""

# The loss has no graph. Each value is the body of `loss_of`.
RAISING = {
    "detach": """
        out = head(body(x)).detach()  # cut
        return F.mse_loss(out, y)
    """,
    "detach in place": """
        out = head(body(x)).tanh()
        out.detach_()  # cut
        return F.mse_loss(out, y)
    """,
    "item": """
        value = F.mse_loss(head(body(x)), y).item()  # cut
        return torch.tensor(value * 2)
    """,
    "legacy constructor": """
        parts = [F.mse_loss(head(body(x)), y), scale * 2]
        return torch.FloatTensor(parts).sum()  # cut
    """,
    "indices of max": """
        _, guess = head(body(x)).max(dim=1)  # cut
        return F.mse_loss(guess.float(), labels.float())
    """,
    "comparison": """
        hits = head(body(x)) > 0  # cut
        return (hits.float() - y).abs().mean()
    """,
    "cast to long": """
        out = head(body(x)).long()  # cut
        return (out - y).square().mean()
    """,
    "no_grad block": """
        with torch.no_grad():  # cut
            out = head(body(x))
        return F.mse_loss(out, y)
    """,
    "no_grad decorator": """
        @torch.no_grad()  # cut
        def predict():
            return head(body(x))
        return F.mse_loss(predict(), y)
    """,
    "inference mode": """
        with torch.inference_mode():  # cut
            out = head(body(x)).sum()
        return out + 1
    """,
    "frozen": """
        for each in [*body.parameters(), *head.parameters()]:
            each.requires_grad = False  # cut
        return F.mse_loss(head(body(x)), y)
    """,
    "sample": """
        action = torch.distributions.Normal(head(body(x)), 1.0).sample()  # cut
        return F.mse_loss(action, y)
    """,
    "numpy": """
        out = head(body(x)).detach().numpy()  # cut
        return torch.tensor(np.mean((out - y.numpy()) ** 2))
    """,
    "past a logged accuracy": """
        out = head(body(x))
        accuracy = (out.argmax(1) == labels).float().mean().item()
        return F.cross_entropy(out.data, labels)  # cut
    """,
    "written into a buffer": """
        rows = torch.zeros(6, 2)
        for index in range(6):
            rows[index] = head(body(x[index])).detach()  # cut
        return F.mse_loss(rows, y)
    """,
}

# Part of the model learns. Each has the parameters that do not, and the body of `loss_of`.
STARVING = {
    "detach": (
        "body",
        """
        hidden = body(x).detach()  # cut
        return F.mse_loss(head(hidden) * scale, y)
        """,
    ),
    "detach behind BatchNorm": (
        "body",
        """
        hidden = F.batch_norm(body(x), torch.zeros(4), torch.ones(4), training=True)
        return F.mse_loss(head(hidden.detach()) * scale, y)  # cut
        """,
    ),
    "data": (
        "scale",
        """
        return F.mse_loss(head(body(x)) * scale.data, y)  # cut
        """,
    ),
    "item": (
        "scale",
        """
        weight = scale.item()  # cut
        return F.mse_loss(head(body(x)) * weight, y)
        """,
    ),
    "number in an attribute": (
        "scale",
        """
        def refresh():
            head.factor = scale.item()  # cut
        refresh()
        return F.mse_loss(head(body(x)) * head.factor, y)
        """,
    ),
    "number in an item": (
        "scale",
        """
        weights = torch.ones(2)
        weights[0] = 2 * scale.item()  # cut
        return F.mse_loss(head(body(x)) * weights, y)
        """,
    ),
    "float": (
        "scale",
        """
        return F.mse_loss(head(body(x)), y) + float(scale**2)  # cut
        """,
    ),
    "math": (
        "scale",
        """
        spread = math.sqrt(scale + 1)  # cut
        return F.mse_loss(head(body(x)) / spread, y)
        """,
    ),
    "tensor of a list": (
        "scale",
        """
        extra = torch.tensor([scale * 2, scale**2]).sum()  # cut
        return F.mse_loss(head(body(x)), y) + extra
        """,
    ),
    "tensor of a tensor": (
        "body",
        """
        hidden = torch.tensor(body(x), dtype=torch.float32)  # cut
        return F.mse_loss(head(hidden) * scale, y)
        """,
    ),
    "numpy": (
        "body",
        """
        array = body(x).detach().numpy()  # cut
        hidden = torch.from_numpy(np.tanh(array))
        return F.mse_loss(head(hidden) * scale, y)
        """,
    ),
    "threshold": (
        "scale",
        """
        mask = (x.abs() > scale).float()  # cut
        return F.mse_loss(head(body(x * mask)), y)
        """,
    ),
    "new Parameter": (
        "body",
        """
        hidden = nn.Parameter(body(x))  # cut
        return F.mse_loss(head(hidden) * scale, y)
        """,
    ),
    "Variable": (
        "body",
        """
        hidden = Variable(body(x), requires_grad=True)  # cut
        return F.mse_loss(head(hidden) * scale, y)
        """,
    ),
    "deep copy": (
        "body",
        """
        twin = copy.deepcopy(body)  # cut
        return F.mse_loss(head(twin(x)) * scale, y)
        """,
    ),
    "checkpoint": (
        "body",
        """
        hidden = checkpoint(body, x, use_reentrant=True)  # cut
        return F.mse_loss(head(hidden) * scale, y)
        """,
    ),
    "gradient without a graph": (
        "body",
        """
        point = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(body(point).tanh().sum(), point, retain_graph=True)  # cut
        return F.mse_loss(head(slope[:, [0, 1, 2, 2]]) * scale, y)
        """,
    ),
}

# Each is a whole cell.
HEALTHY = {
    "a module that is not called": """
        train(lambda: body(x).square().mean())
    """,
    "a frozen layer": """
        body.requires_grad_(False)
        train(lambda: F.mse_loss(head(body(x)) * scale, y))
    """,
    "logging": """
        def loss_of():
            out = head(body(x))
            log.append((float(scale), out.argmax(1).tolist(), out.detach().numpy().std()))
            return F.mse_loss(out, y)
        log = []
        train(loss_of)
    """,
    "the norm of an unused parameter is logged": """
        def loss_of():
            log.append(sum(each.norm() for each in opt.param_groups[0]["params"]).item())
            return body(x).square().mean()
        log = []
        train(loss_of)
    """,
    "a metric from a head that is not trained": """
        def loss_of():
            with torch.no_grad():
                log.append(F.mse_loss(head(body(x)), y).item())
            return body(x).square().mean()
        log = []
        train(loss_of)
    """,
    "a warm-up that ends": """
        for step in range(8):
            hidden = body(x).detach() if step < 5 else body(x)
            opt.zero_grad()
            F.mse_loss(head(hidden) * scale, y).backward()
            opt.step()
    """,
    "a target that is in the optimizer": """
        twin = copy.deepcopy(body)
        opt.add_param_group({"params": list(twin.parameters())})
        train(lambda: F.mse_loss(body(x), twin(x + 1).detach()))
    """,
    "a target in a loss that is written by hand": """
        twin = copy.deepcopy(body)
        opt.add_param_group({"params": list(twin.parameters())})
        train(lambda: (body(x)[:, 0] - 0.9 * twin(x).max(1).values.detach()).square().mean())
    """,
    "a teacher in a loss that is written by hand": """
        twin = nn.Linear(3, 4)
        opt.add_param_group({"params": list(twin.parameters())})
        train(lambda: -(twin(x).softmax(1).detach() * body(x).log_softmax(1)).sum())
    """,
    "a metric that is computed with grad mode on": """
        def loss_of():
            print(F.mse_loss(head(body(x)), y).item())
            return body(x).square().mean()
        train(loss_of)
    """,
    "a layer that starts from another's weights": """
        twin = nn.Linear(3, 4)
        opt.add_param_group({"params": list(twin.parameters())})
        body.load_state_dict(twin.state_dict())
        train(lambda: body(x).square().mean())
    """,
    "features that are computed once": """
        with torch.no_grad():
            features = body(x)
        train(lambda: F.mse_loss(head(features), y))
    """,
    "a target network that is replaced by a new copy": """
        agent = nn.ModuleDict({"online": body, "target": copy.deepcopy(body)})
        opt = torch.optim.SGD(agent.parameters(), lr=0.1)
        for renewal in range(2):
            train(lambda: F.mse_loss(agent.online(x), agent.target(x).detach() + 1))
            agent["target"] = copy.deepcopy(agent.online)
    """,
    "a lazy layer": """
        lazy = nn.LazyLinear(2)
        opt = torch.optim.SGD(lazy.parameters(), lr=0.1)
        train(lambda: lazy(x).sum())
    """,
    "the value of an unused parameter is printed": """
        def loss_of():
            print(f"{scale.exp():.2f}")
            return body(x).square().mean()
        train(loss_of)
    """,
    "an average that is in the optimizer": """
        twin = copy.deepcopy(body)
        opt.add_param_group({"params": list(twin.parameters())})
        def loss_of():
            with torch.no_grad():
                for slow, fast in zip(twin.parameters(), body.parameters()):
                    slow.data.lerp_(fast.data, 0.1)
                target = twin(x + 1)
            return (body(x) - target).square().mean()
        train(loss_of)
    """,
    "an adversary": """
        own = torch.optim.SGD(body.parameters(), lr=0.1)
        other = torch.optim.SGD(head.parameters(), lr=0.1)
        for step in range(4):
            fake = body(x)
            other.zero_grad(); head(fake.detach()).mean().backward(); other.step()
            own.zero_grad(); (-head(fake).mean()).backward(); own.step()
    """,
    "a backward in two halves": """
        for step in range(4):
            opt.zero_grad()
            hidden = body(x)
            border = hidden.detach().requires_grad_()
            F.mse_loss(head(border) * scale, y).backward()
            hidden.backward(border.grad)
            opt.step()
    """,
    "gradients that are set by hand": """
        for step in range(4):
            slopes = torch.autograd.grad(body(x).square().mean(), list(body.parameters()))
            for each, slope in zip(body.parameters(), slopes):
                each.grad = slope
            opt.step()
    """,
    "a constant for an empty batch": """
        for step in range(4):
            loss = F.mse_loss(head(body(x)), y) if step else torch.zeros(()).requires_grad_()
            opt.zero_grad(); loss.backward(); opt.step()
    """,
    "a number that is differentiated by": """
        point = torch.tensor(2.0)
        point.requires_grad = True
        for step in range(4):
            (3 * point * point).backward()
            point = (point - 0.1 * point.grad).detach().requires_grad_()
    """,
    "a head that is replaced before the optimizer is made": """
        net = nn.Sequential(body, head)
        net[1] = nn.Linear(4, 2)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        train(lambda: F.mse_loss(net(x), y))
    """,
    "a new head that joins the optimizer": """
        net = nn.Sequential(body, head)
        net[1] = nn.Linear(4, 2)
        opt.add_param_group({"params": list(net[1].parameters())})
        train(lambda: F.mse_loss(net(x), y))
    """,
    "weights that are tied late": """
        first, second = nn.Linear(3, 3), nn.Linear(3, 3)
        opt = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
        second.weight = first.weight
        train(lambda: second(first(x)).square().mean())
    """,
    "idle experts": """
        experts, gate = nn.ModuleList(nn.Linear(3, 2) for _ in range(8)), nn.Linear(3, 8)
        opt = torch.optim.SGD([*experts.parameters(), *gate.parameters()], lr=0.01)
        def loss_of():
            share, chosen = gate(x[0]).softmax(0).max(0)
            every = [expert(x[0]) for expert in experts]
            return F.mse_loss(share * every[chosen], y[0])
        train(loss_of)
    """,
    "a custom Function": """
        class Rounded(torch.autograd.Function):
            @staticmethod
            def forward(ctx, value):
                return torch.from_numpy(value.detach().numpy().round(1))
            @staticmethod
            def backward(ctx, gradient):
                return gradient
        train(lambda: F.mse_loss(head(Rounded.apply(body(x))), y))
    """,
    "a reentrant checkpoint with a live input": """
        train(lambda: F.mse_loss(checkpoint(head, body(x), use_reentrant=True), y))
    """,
    "a closure": """
        search = torch.optim.LBFGS([*body.parameters(), *head.parameters()], max_iter=2)
        def closure():
            search.zero_grad()
            loss = body(x).square().mean()
            loss.backward()
            return loss
        for step in range(4):
            search.step(closure)
    """,
    "a fixed basis that starts as a copy of the weights": """
        start = [each.detach().clone() for each in opt.param_groups[0]["params"]]
        train(lambda: body(x).square().mean() + (body.weight - start[0]).square().sum())
    """,
    "two tasks that take turns slowly": """
        for step in range(10):
            hidden = body(x)
            extra = head(hidden)
            opt.zero_grad()
            (F.mse_loss(extra, y) if step % 5 == 4 else hidden.square().mean()).backward()
            opt.step()
    """,
}
