"""How each test has done, night by night: an index of the records, what it shows, and a static site."""
