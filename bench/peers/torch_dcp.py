"""Joins a distributed checkpoint into one file with PyTorch's own converter, which neither casts nor renames."""

import sys
from pathlib import Path

from torch.distributed.checkpoint.format_utils import dcp_to_torch_save


def main() -> None:
    source, destination = sys.argv[1:]
    Path(destination).mkdir()
    dcp_to_torch_save(source, Path(destination) / "model.pt")


if __name__ == "__main__":
    main()
