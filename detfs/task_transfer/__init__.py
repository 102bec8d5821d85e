"""TTNet (Pal and Balasubramanian 2019): the head of a class that has no labels."""
