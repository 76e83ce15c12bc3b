"""Lays a report out as text, a picture or a page. It reads only the report, and needs no torch.

html.py    the static copy for a notebook, and the page that `--html` writes
payload/   the plain data that the front end gets, declared in `web/types.d.ts`
text/      the compiler-style diagnostic
graph/     groups the boxes, chooses what to fold, and goes through DOT and Graphviz to SVG
web/       templates, CSS, and ES modules, which are joined when loaded: there is no build step
assets.py  reads `web/`
diff.py    edits, applied to a text or shown as a diff
excerpts.py  the source lines that may be stored

The widget that answers the front end's requests is in `explorer/`. `.ci/lint-js` lints and
type-checks `web/`, and `.ci/lint-js --write` formats it. The tests in `tests/explorer/` need
`chromium` on the path.
"""
