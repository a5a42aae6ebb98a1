"""The timeline of one CTA: `recording` notes what happens, and `perfetto` draws it."""
