"""Make a key pair for signing cache entries, packages and releases."""

import argparse
from pathlib import Path

from modelkiln.base import signing


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("key", type=Path, metavar="FILE", help="where the private key goes; the public one is FILE.pub")


def run(args: argparse.Namespace) -> int:
    fingerprint = signing.generate_key(args.key)
    print(f"{args.key}: private key {fingerprint}. Keep it secret; sign with {signing.SIGNING_KEY_VARIABLE}={args.key}")
    print(f"{args.key}.pub: public key. Add its line to the file that {signing.TRUSTED_KEYS_VARIABLE} names.")
    return 0
