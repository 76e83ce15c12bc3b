from inplace_magic.render.diff import apply_edits


def lines_of(report, finding, role="cut"):
    labels = [label for label in finding.labels if label.role == role]
    return [report.sources[x.source].text.split("\n")[x.line - 1].strip() for x in labels]


def marked(text):
    return [line.strip() for line in text.split("\n") if line.endswith("# cut")]


def edited(report, finding):
    """The body of the checked cell, with the first fix applied."""
    edits = finding.fixes[0].edits
    (source,) = {edit.source for edit in edits}
    return apply_edits(report.sources[source].text, edits).partition("\n")[2]
