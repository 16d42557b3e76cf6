"""Plumbing that every layer uses: errors, limits, atomic writes, progress, parallel maps and seeds."""
