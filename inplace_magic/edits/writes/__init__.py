"""The edits of one write, or of the op that saved its tensor. `proof.py` says when one is safe."""
