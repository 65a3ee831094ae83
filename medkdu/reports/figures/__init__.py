"""The figures of a report, each as wide as one column of a journal."""
