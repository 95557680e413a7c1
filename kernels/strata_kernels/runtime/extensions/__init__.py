"""Extensions at run time: which build fits the process, and loading it."""
