"""From a trace to findings, in the user's terms. What happened is decided here, once.

1. `examine` turns a fault into the `FaultDiagnosis` of its kind (`kinds/`), which holds the
   tensor's names (`variables`, `aliases`), the written expression (`target`) and the `causes`.
   For a fault in a training loop, those are read from a snapshot (`training/`).
2. `grouped` gathers the faults that the same lines are to blame for.
3. `explain` words one group as a finding, in a `Diagnosis` that `fixes` reads.
4. `assemble` puts the findings in a report.
"""

from inplace_magic.diagnose.findings import Diagnosis, assemble, explain
from inplace_magic.diagnose.groups import grouped
from inplace_magic.diagnose.kinds import examine

__all__ = ["Diagnosis", "assemble", "examine", "explain", "grouped"]
