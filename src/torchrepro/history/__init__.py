"""Show how each test has done, night by night: in the terminal, as JSON and as a static site."""
