"""`medkdu init`: looks at a data folder, and writes a recipe and site file to start from."""
