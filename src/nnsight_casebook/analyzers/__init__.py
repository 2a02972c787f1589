"""One file for each analysis: arguments in, a labelled dataset out."""
