"""Run all nine cases on the hand-set toy, and write them as one HTML file. It needs no download."""

from nnsight_casebook import Casebook, toys

book = Casebook(toys.induction_model())
report = book.report(toys.induction_task(), "toy-report.html")
print(report)

# Each part of the report is a result of its own.
print()
print(report.results["wiring"])
