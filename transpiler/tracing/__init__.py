"""From an eager Layer and its optimizer to a PIR program, or to a refusal. See docs/layers.md."""
