"""Reading runs: tables, comparisons and the HTML page."""
