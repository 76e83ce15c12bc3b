"""PyTorch refused a write to a leaf that requires grad, or to a view of one."""

from collections.abc import Iterator

from inplace_magic.diagnose.target import Target
from inplace_magic.diagnose.write_causes import InplaceFlag
from inplace_magic.edits.repair import Proposal, Repair, Unfit, known
from inplace_magic.edits.writes import leaf_intent, leaves, proof
from inplace_magic.edits.writes.leaf_intent import Intent
from inplace_magic.kinds.refused import RefusedDiagnosis
from inplace_magic.trace import LeafWrite


class LeafWriteDiagnosis(RefusedDiagnosis[LeafWrite]):
    """The diagnosis of "a leaf Variable that requires grad is being used in an in-place …"."""

    def _decide(self) -> None:
        self._decide_for([self.fault.write])

    def candidates(self) -> Iterator[Repair | None]:
        """An edit only where the code shows what the write is for."""
        target, attempt = self.target, self.attempt
        if self.fault.needed:
            # A reentrant checkpoint makes a leaf of its input. Other writes in backward get none.
            is_its_input = target is None or proof.writes_to_its_input(target)
            if is_its_input and self.fault.write.call.runs_inside("checkpoint"):
                yield from self._at_the_write(self.fault.refusal)
        elif target is None:
            if flag := self.cause(InplaceFlag):
                yield attempt(leaves.clone_for_a_layer, flag)
        elif target.root is not None:
            made = leaf_intent.table_creation(target)
            if made and (table := attempt(leaves.plain_table, target, made)):
                yield table
                return
            intent = attempt(leaf_intent.intent_of, target, self.trace.backwards)
            if intent is Intent.UPDATE:
                yield attempt(leaves.under_no_grad, target)
            elif intent is Intent.FORWARD:
                yield from leaves.clones(target, attempt)

    def with_advice(self, edits: list[Proposal]) -> list[Proposal]:
        target = self.target
        if edits or target is None:
            return edits
        if target.root is not None and (choice := self.attempt(self._both_edits, target)):
            return choice
        readings = [leaves.advice_for_no_grad(target), leaves.advice_to_clone(target)]
        if not target.is_statement or any(context.other_leaves for context in target.contexts):
            readings.reverse()
        return readings

    def _both_edits(self, target: Target) -> list[Proposal]:
        if (
            self.fault.needed
            or leaf_intent.intent_of(target, self.trace.backwards) is not Intent.EITHER
        ):
            raise Unfit("only one reading has an edit")
        forward = known(next(leaves.clones(target, self.attempt)))
        return [forward.as_side(), leaves.under_no_grad(target).as_side()]
