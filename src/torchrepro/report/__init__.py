"""Write runs and findings as HTML, Markdown and JUnit."""
