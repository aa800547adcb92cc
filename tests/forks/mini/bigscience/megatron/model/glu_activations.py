import torch


class _GLUBaseModule(torch.nn.Module):
    def forward(self, x):
        linear, gate = x.chunk(2, -1)
        return linear * self.function(gate)


class LiGLU(_GLUBaseModule):
    function = torch.nn.Identity()


class GEGLU(_GLUBaseModule):
    function = torch.nn.GELU()


class ReGLU(_GLUBaseModule):
    function = torch.nn.ReLU()


class SwiGLU(_GLUBaseModule):
    function = torch.nn.SiLU()


liglu = LiGLU().forward
geglu = GEGLU().forward
reglu = ReGLU().forward
swiglu = SwiGLU().forward
GLU_ACTIVATIONS = {"liglu": liglu, "geglu": geglu, "reglu": reglu, "swiglu": swiglu}
