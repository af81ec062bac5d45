"""Every table, figure and page. The packages below this one hold numbers only."""
