"""Edits of a test's own, in place of those that the rules offer. A child process can import it."""

from inplace_magic.report import Edit, Fix

REMOVAL = "make a new tensor instead"
ASSUMPTION = " It assumes that nothing else reads it."


def offering(offered, unproven=()):
    """A `fixes.suggest` with one fix for each new text of the line that writes.

    The text is the fix's title too. One that ends in a comment counts as a removal of the write.
    """

    def suggest(diagnosis, trace, to_verify=False):
        write = next(label for label in diagnosis.finding.labels if label.role == "write")
        line = trace.documents[write.source].lines[write.line - 1]
        indent = line.removesuffix(line.lstrip())
        fixes = []
        for text in (*offered, *unproven) if to_verify else offered:
            edit = Edit(write.source, write.line, write.line, indent + text)
            is_removal = text.endswith("# removal")
            fix = Fix(
                REMOVAL if is_removal else text,
                "local",
                edits=(edit,),
                explanation=f"Same.{ASSUMPTION}",
                assumption=ASSUMPTION.strip(),
                removes_write=is_removal,
            )
            fixes.append(fix)
        return tuple(fixes)

    return suggest
