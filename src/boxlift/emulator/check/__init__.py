"""The happens-before checker."""
