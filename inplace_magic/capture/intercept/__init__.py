"""The places where torch calls us. They keep the records, and tell the detectors what happened."""
