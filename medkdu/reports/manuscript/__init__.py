"""What a paper needs beside the figures: tables, the methods with their references, and reporting checklists."""
