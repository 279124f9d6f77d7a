"""Saves a checkpoint's first layers and first tokens, to take real weights to a GPU host with a small upload limit."""

import argparse

from program import SMOL
from transformers import AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where to save it")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--vocabulary", type=int, default=2048)
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto", num_hidden_layers=args.layers)
    model.resize_token_embeddings(args.vocabulary)
    model.save_pretrained(args.folder)


if __name__ == "__main__":
    main()
