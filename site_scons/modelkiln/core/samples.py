"""Users' samples are often private data, so files that hold them stay on this machine unless the user says so."""

from collections.abc import Mapping
from dataclasses import replace

from modelkiln.base.quantities import is_on
from modelkiln.core.receipt import Receipt

SHARE_VARIABLE = "MODELKILN_SHARE_SAMPLES"
# In a receipt's details: set if an `expected=` file brought samples; the companions that were not shipped.
RECORDED_SAMPLES, WITHHELD = "recorded_samples", "withheld"


def private_files(receipt: Receipt, variables: Mapping[str, str]) -> list[str]:
    """The suffixes of the files that must stay here: recorded calls that include a sample."""
    has_samples = "source sample" in receipt.key.facts or receipt.details.get(RECORDED_SAMPLES)
    if not has_samples or is_on(variables, SHARE_VARIABLE):
        return []
    return [suffix for suffix in receipt.files if suffix.endswith(".npz") or receipt.kind == "expected"]


def as_shipped(receipt: Receipt, variables: Mapping[str, str]) -> Receipt:
    """The receipt without its private companions. The artifact itself was named by the user, and so is shipped."""
    if not (withheld := list(filter(None, private_files(receipt, variables)))):
        return receipt
    companions = {suffix: blob for suffix, blob in receipt.companions.items() if suffix not in withheld}
    return replace(receipt, companions=companions, details={**receipt.details, WITHHELD: withheld})


def describe_withheld(receipts: Mapping[str, Receipt]) -> list[str]:
    return [
        f"{name}{suffix}: left out, as it holds your samples. `modelkiln verify` on the device needs it: "
        f"--share-samples or {SHARE_VARIABLE}=1 ships it."
        for name, receipt in receipts.items()
        for suffix in receipt.details.get(WITHHELD, ())
    ]
