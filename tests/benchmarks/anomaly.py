"""How often anomaly mode and --deep name the source of a NaN, and raise a false alarm.

python -m tests.benchmarks.anomaly
"""

import warnings

import torch

from tests.non_finite.programs import FAULTY, HEALTHY
from tests.non_finite.test_non_finite import checked, lines, marked, weights_after


def told_by_anomaly_mode(program):
    """The forward tracebacks that it prints. None if it does not raise."""
    with warnings.catch_warnings(record=True, action="always") as shown:
        try:
            with torch.autograd.detect_anomaly():
                weights_after(program.text)
        except RuntimeError:
            return "\n".join(str(warning.message) for warning in shown)
    return None


def main():
    theirs = ours = masks = 0
    for program in FAULTY.values():
        (source,) = marked(program, "source")
        report = checked(program.text, deep=True)[1]
        theirs += source.strip() in (told_by_anomaly_mode(program) or "")
        ours += lines(report, "source") == [source]
        masks += bool(lines(report, "mask"))
    with_mask = sum(bool(marked(program, "mask")) for program in FAULTY.values())
    print(f"of {len(FAULTY)} sources, anomaly mode names {theirs}, and --deep {ours}")
    print(f"of {with_mask} masks, --deep names {masks}")
    theirs = sum(told_by_anomaly_mode(program) is not None for program in HEALTHY.values())
    ours = sum(bool(checked(program.text, deep=True)[1].warnings) for program in HEALTHY.values())
    print(
        f"of {len(HEALTHY)} healthy ones, anomaly mode stops {theirs}, and --deep warns of {ours}"
    )


if __name__ == "__main__":
    main()
