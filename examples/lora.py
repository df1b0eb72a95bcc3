"""LoRA as ordinary eager Layers: a frozen model, and a low-rank change to each of its Linears."""

import paddle
from paddle import nn


class Adapter(nn.Layer):
    def __init__(self, linear, rank):
        super().__init__()
        inputs, outputs = linear.weight.shape
        zeros = nn.initializer.Constant(0.0)  # so that training starts from the model as it is
        self.down = self.create_parameter([inputs, rank])
        self.up = self.create_parameter([rank, outputs], default_initializer=zeros)

    def forward(self, x):
        return x @ self.down @ self.up


class WithAdapters(nn.Layer):
    """`model` keeps its own keys, so it loads and saves as it does alone."""

    def __init__(self, model, rank):
        super().__init__()
        self.model, self.adapters = model, nn.LayerDict()
        for parameter in model.parameters():
            parameter.stop_gradient = True
        for path, linear in self._linears():
            adapter = self.adapters[path] = Adapter(linear, rank)
            linear.register_forward_post_hook(lambda _, x, y, adapter=adapter: y + adapter(*x))

    def _linears(self):
        for path, layer in self.model.named_sublayers():
            if isinstance(layer, nn.Linear) and path != "lm_head":
                yield path.replace(".", "_"), layer

    def forward(self, *args, **kwargs):
        return self.model(*args, **kwargs)

    @paddle.no_grad()
    def merge(self):
        """Moves the adapters' changes into the model's weights."""
        for path, linear in self._linears():
            adapter = self.adapters[path]
            linear.weight.add_(adapter.down @ adapter.up)
            adapter.up.zero_()
