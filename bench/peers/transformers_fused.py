"""Loads a checkpoint with transformers and saves it with its experts stacked, as it holds them in memory."""

import sys

from transformers import AutoModelForCausalLM


def main() -> None:
    source, destination = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    model.save_pretrained(destination, save_original_format=False)


if __name__ == "__main__":
    main()
