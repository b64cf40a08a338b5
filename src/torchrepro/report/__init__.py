"""Write runs and findings as HTML, Markdown and JUnit.

Test output, test names and commit subjects could hold anything. So every form shows them as plain text, without colour
codes or control characters, and no symbolic link in a run's folder is followed.
"""
