"""The devices that a target can name, and how a name such as `h100x8` or `v5e-8` is read."""

import re
from dataclasses import dataclass
from typing import Literal

from rl_recipes.base.problems import Refused, choose_from, either, refusal

Kind = Literal["cpu", "gpu", "tpu"]


@dataclass(frozen=True)
class Device:
    name: str
    kind: Kind
    memory_gib: float | None
    """What a program can allocate, which is less than the size on the label."""
    capability: tuple[int, int] | None = None
    """CUDA compute capability."""
    tflops: float | None = None
    """The maker's rating for dense 16-bit matrix products, of the fastest form that has the name."""
    gb_per_s: float | None = None
    """Its memory's rated bandwidth."""

    @property
    def rated(self) -> dict[str, float] | None:
        return {"tflops": self.tflops, "gb_per_s": self.gb_per_s} if self.tflops and self.gb_per_s else None


DEVICES = {
    device.name: device
    for device in [
        Device("cpu", "cpu", None),
        Device("t4", "gpu", 14.5, (7, 5), tflops=65, gb_per_s=320),
        Device("v100", "gpu", 15.7, (7, 0), tflops=125, gb_per_s=900),
        Device("l4", "gpu", 22.0, (8, 9), tflops=121, gb_per_s=300),
        Device("l40s", "gpu", 44.3, (8, 9), tflops=362, gb_per_s=864),
        Device("a100-40gb", "gpu", 39.3, (8, 0), tflops=312, gb_per_s=1555),
        Device("a100-80gb", "gpu", 79.1, (8, 0), tflops=312, gb_per_s=2039),
        Device("h100", "gpu", 79.1, (9, 0), tflops=989, gb_per_s=3350),
        Device("h200", "gpu", 139.7, (9, 0), tflops=989, gb_per_s=4800),
        Device("b200", "gpu", 178.3, (10, 0), tflops=2250, gb_per_s=8000),
        Device("v5e", "tpu", 15.75, tflops=197, gb_per_s=820),
        Device("v5p", "tpu", 95.73, tflops=459, gb_per_s=2460),
        Device("v6e", "tpu", 31.24, tflops=920, gb_per_s=1640),
    ]
}

# The number in a slice's name -> (chips per host, hosts). A v5p name counts cores, two to a chip.
_LITE_SLICES = {n: (n, 1) if n <= 8 else (4, n // 4) for n in (1, 4, 8, 16, 32, 64, 128, 256)}
_SLICES = {
    "v5e": _LITE_SLICES,
    "v6e": _LITE_SLICES,
    "v5p": {n: (4, n // 8) for n in (8, 16, 32, 64, 128, 256, 512, 1024)},
}


@dataclass(frozen=True)
class Hardware:
    name: str
    device: Device
    per_node: int
    nodes: int

    @property
    def kind(self) -> Kind:
        return self.device.kind

    @property
    def devices(self) -> int:
        return self.per_node * self.nodes

    def __str__(self) -> str:
        return self.name if self.nodes == 1 or self.kind == "tpu" else f"{self.nodes} nodes of {self.name}"


def parse(name: str, nodes: int | None = None, origin: str | None = None) -> Hardware:
    def refuse(message: str, fix: str) -> Refused:
        return refusal("hardware", message, fix, origin)

    name = name.lower()
    if name == "cpu":
        return Hardware(name, DEVICES[name], 1, nodes or 1)
    if (gpu := re.fullmatch(r"(.+)x([1-9]\d{0,2})", name)) and gpu[1] in _names("gpu"):
        return Hardware(name, DEVICES[gpu[1]], int(gpu[2]), nodes or 1)
    if (tpu := re.fullmatch(r"(.+)-(\d{1,5})", name)) and tpu[1] in _SLICES:
        sizes = _SLICES[tpu[1]]
        if int(tpu[2]) not in sizes:
            raise refuse(f"There is no {name} slice.", f"Use {either(f'{tpu[1]}-{n}' for n in sizes)}.")
        chips, hosts = sizes[int(tpu[2])]
        if nodes not in (None, hosts):
            raise refuse(
                f"A {name} slice has {hosts} host(s), not {nodes}.", "Leave the number of nodes out."
            )
        return Hardware(name, DEVICES[tpu[1]], chips, hosts)
    examples = ["cpu", *(f"{gpu}x1" for gpu in _names("gpu")), *(f"{tpu}-8" for tpu in _SLICES)]
    raise refuse(
        f"{name} is not `cpu`, `<gpu>x<GPUs per node>` or a TPU slice that this runner knows.",
        choose_from(name, examples).removesuffix(".") + ", with the count that you have.",
    )


def rentable(kind: Kind) -> list[Hardware]:
    """List each TPU slice, or each GPU in the counts that clouds rent it in, up to 32 nodes."""
    if kind == "tpu":
        return [parse(f"{tpu}-{size}") for tpu, sizes in _SLICES.items() for size in sizes]
    counts = [*((count, 1) for count in (1, 2, 4)), *((8, nodes) for nodes in (1, 2, 4, 8, 16, 32))]
    return [parse(f"{gpu}x{count}", nodes) for gpu in _names(kind) for count, nodes in counts]


def divisors(number: int) -> list[int]:
    """List the sizes up to 4,096 into which devices, heads or a batch of this number split evenly."""
    return [size for size in range(1, min(number, 4096) + 1) if number % size == 0]


def _names(kind: Kind) -> list[str]:
    return [name for name, device in DEVICES.items() if device.kind == kind]
