"""The checks that `TokenReconciler` runs, one concern to a module."""
