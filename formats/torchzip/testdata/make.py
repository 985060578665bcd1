"""Writes views.pt, the tensors that the framework fixtures lack. Run it in this directory."""

import torch

base = torch.arange(24, dtype=torch.uint8).reshape(4, 6)
tagged = base[0].clone()
tagged.note = "has an attribute"  # type: ignore[attr-defined]
dtypes = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
}
torch.save(
    {
        "base": base,
        "tied": base,
        "transposed": base[:2, :3].T,
        "window": base[1:3, 2::2],
        "expanded": base[1, :2].expand(2, 2),
        "scalar": base[3, 5],
        "empty": torch.empty(0, 3, dtype=torch.uint8),
        "parameter": torch.nn.Parameter(base[2, :2].clone(), requires_grad=False),
        "tagged": tagged,
        "dtypes": {name: torch.ones(5).to(dtype)[2:] for name, dtype in dtypes.items()},
    },
    "views.pt",
)
