"""The plain data that the explorer's front end shows. `web/types.d.ts` declares its shape.

Its keys are stored in users' notebooks and pages, so they keep their names. A *summary* has the
findings, a *listing* has one source's lines, and a *scene* has one picture of the graph with the
details of its boxes.
"""
