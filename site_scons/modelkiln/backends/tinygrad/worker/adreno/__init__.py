"""The experimental `qcom-ir3` target: Adreno 630 code, compiled by Mesa on a machine with no such GPU."""
