"""What ``explain`` is made of: the program that would run, its rows, and their times."""
