"""Packed sequences. Their size depends on values, so capture keeps the padded tensor and its lengths instead."""
