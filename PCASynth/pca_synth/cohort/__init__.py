"""Cases and cohorts: finding them on disk, checking them and writing them."""
