"""Devices, locks, cancellation and files on disk."""
